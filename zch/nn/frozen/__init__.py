"""zch's modules as plain tensor operations, which every tracer and ONNX can follow."""
