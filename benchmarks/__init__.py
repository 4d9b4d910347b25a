"""tensorkiln beside ONNX Runtime and OpenVINO. Run `python -m benchmarks --help`."""
