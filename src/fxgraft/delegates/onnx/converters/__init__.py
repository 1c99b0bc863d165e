"""Each op's ONNX form, one family a file. `verified.py` says for which dtypes a form may be used."""

from fxgraft.delegates.onnx.converters import elementwise, indexing, layers, reductions, shapes, sizes
from fxgraft.delegates.onnx.converters.table import CONVERTERS

__all__ = ["CONVERTERS", "elementwise", "indexing", "layers", "reductions", "shapes", "sizes"]
