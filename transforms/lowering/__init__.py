"""Lowering from the `onnx` dialect to the `barracuda` dialect, in one traversal.

builder.py          emits layers, and the scalar computations for dynamic dimensions
conversions.py      the transposes and reshapes that change a layout or a shape
weights.py          permutes constants at compile time
value_map.py        maps each ONNX value to its lowered tensors
slot_assignment.py  maps the factors of an axis order to slots
context.py          the state for lowering one op
layers/             the lowering of each operator family
convert.py          the pass
"""

from opt_tool.transforms.lowering.convert import ConvertOnnxToBarracuda, has_layer

__all__ = ["ConvertOnnxToBarracuda", "has_layer"]
