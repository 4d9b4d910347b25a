"""Reading and writing ONNX."""
