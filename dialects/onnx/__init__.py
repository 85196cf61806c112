"""The `onnx` dialect: every standard operator, with opset-independent semantics."""

from xdsl.ir import Dialect

from opt_tool.dialects.core.constants.attribute import WeightsAttr
from opt_tool.dialects.core.tensors import StringType
from opt_tool.dialects.onnx.ops import OPS, CustomOp, EntryPointOp, NoValueOp, ReturnOp, YieldOp
from opt_tool.dialects.onnx.types import MapType, OpaqueType, OptType, SeqType, UnknownType


def create_dialect() -> Dialect:
    return Dialect(
        "onnx",
        [*OPS.values(), CustomOp, EntryPointOp, NoValueOp, ReturnOp, YieldOp],
        [MapType, OpaqueType, OptType, SeqType, StringType, UnknownType, WeightsAttr],
    )
