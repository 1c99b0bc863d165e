"""ONNX Runtime as a delegate."""

from fxgraft.delegates.onnx.delegate import OnnxRuntime

__all__ = ["OnnxRuntime"]
