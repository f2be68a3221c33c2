"""These modules build graphs for ONNX Runtime and run them, with no need of torch."""
