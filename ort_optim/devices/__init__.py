"""Memory and ONNX Runtime on the CPU and on CUDA, and other libraries' arrays."""
