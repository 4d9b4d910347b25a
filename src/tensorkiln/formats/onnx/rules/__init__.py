"""The meaning of each ONNX op. Every module here is imported when a model is first read."""
