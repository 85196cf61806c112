"""Targets: the writers for MLIR, ONNX, LiteRT and Barracuda."""
