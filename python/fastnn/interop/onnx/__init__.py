"""Export to ONNX, from the graph that a model traces."""
