"""Runtimes to offload to. Each is imported on first use, since it needs packages of its own."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fxgraft.delegates.onnx import OnnxRuntime

__all__ = ["OnnxRuntime"]


def __getattr__(name: str) -> Any:
    if name != "OnnxRuntime":
        raise AttributeError(f"module 'fxgraft.delegates' has no attribute {name!r}")
    try:
        from fxgraft.delegates.onnx import OnnxRuntime
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"The OnnxRuntime delegate needs {error.name}: pip install onnx onnxruntime", name=error.name
        ) from error
    return OnnxRuntime
