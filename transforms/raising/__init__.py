"""Raising from the `barracuda` dialect to standard ONNX, which defines each layer's semantics.

context.py  maps each rank-8 tensor to ONNX tensors
layers/     the raising of each layer family
convert.py  the pass
"""

from opt_tool.transforms.raising.convert import ConvertBarracudaToOnnx, raise_module

__all__ = ["ConvertBarracudaToOnnx", "raise_module"]
