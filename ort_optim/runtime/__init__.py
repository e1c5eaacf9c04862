"""Run optimizer graphs in place through ONNX Runtime."""
