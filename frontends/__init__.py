"""Frontends: the ONNX importer and the MLIR parser."""
