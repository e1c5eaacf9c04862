"""`Trainer`: forward pass, loss, backward pass and update of an ONNX model, as one graph."""
