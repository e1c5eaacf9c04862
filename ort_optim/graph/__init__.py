"""Rules and parameter specs in, an ONNX model out. Nothing here needs ONNX Runtime."""
