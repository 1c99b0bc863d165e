"""ONNX Runtime as a delegate."""
