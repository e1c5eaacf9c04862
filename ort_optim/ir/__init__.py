"""Write ONNX nodes, and follow the edges between them."""
