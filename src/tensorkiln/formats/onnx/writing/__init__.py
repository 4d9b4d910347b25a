"""The parts of the ONNX writer: the graph being built, and a rule for each op."""
