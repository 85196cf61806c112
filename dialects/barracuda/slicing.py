"""Layers that slice, concatenate or pad tensors."""

from xdsl.ir import SSAValue
from xdsl.irdl import (
    operand_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.utils.exceptions import VerifyException

from opt_tool.dialects.barracuda.layer import (
    PureLayer,
    ResultType,
    define_layer,
    require_dynamic_values,
    require_equal_sizes,
    require_same_dtype,
    require_slots,
)
from opt_tool.dialects.barracuda.parameters import (
    declare_dynamic_ints_parameter,
    declare_ints_parameter,
    declare_slot_parameter,
    declare_slots_parameter,
    declare_string_parameter,
)
from opt_tool.dialects.barracuda.slots import SLOT_NAMES
from opt_tool.dialects.core.tensors import get_ranked_shape
from opt_tool.dialects.core.traits import (
    DataMovement,
)


@define_layer
class ConcatLayer(PureLayer):
    name = "barracuda.concat"

    inputs = var_operand_def()
    result = result_def()

    traits = traits_def(DataMovement())

    axis = declare_slot_parameter()

    def infer_result_types(self) -> list[ResultType]:
        axis, operand_shapes = self.axis, [get_ranked_shape(operand) for operand in self.operands]
        if not operand_shapes:
            raise VerifyException("requires at least 1 operand, got 0")
        require_same_dtype(*self.operands)
        for shape in dict.fromkeys(operand_shapes):
            for slot, slot_name in enumerate(SLOT_NAMES):
                if slot != axis:
                    require_equal_sizes(
                        shape[slot], operand_shapes[0][slot], f"operand size in slot {slot_name}"
                    )
        axis_sizes = [shape[axis] for shape in operand_shapes]
        return self.derive_result_type(
            [(axis, None if None in axis_sizes else sum(filter(None, axis_sizes)))]
        )


@define_layer
class SliceLayer(PureLayer):
    """Slices `axes`. As in ONNX, negative bounds count from the end, and all bounds are clamped."""

    name = "barracuda.slice"

    input = operand_def()
    dynamic_values = var_operand_def()
    result = result_def()

    traits = traits_def(DataMovement())

    axes = declare_slots_parameter()
    starts = declare_dynamic_ints_parameter()
    ends = declare_dynamic_ints_parameter()
    steps = declare_ints_parameter(())

    @property
    def effective_steps(self) -> tuple[int, ...]:
        return self.steps or (1,) * len(self.axes)

    def get_dynamic_operand_count(self) -> int:
        return (self.starts + self.ends).count(None)

    def get_ranges(self) -> dict[int, range | None]:
        """Return the selected indices in each of `axes`; None for a dynamic size or bound."""
        shape, range_by_slot = get_ranked_shape(self.input), dict[int, range | None]()
        for axis, start, end, step in zip(self.axes, self.starts, self.ends, self.effective_steps):
            size = shape[axis]
            if size is None or start is None or end is None:
                range_by_slot[axis] = None
            else:
                range_by_slot[axis] = range(size)[max(start, -size) : end : step]
        return range_by_slot

    def infer_result_types(self) -> list[ResultType]:
        for parameter_name, parameter_elements in (
            ("starts", self.starts),
            ("ends", self.ends),
            ("steps", self.effective_steps),
        ):
            self.require_parameter(
                parameter_name,
                len(parameter_elements) == len(self.axes),
                "have one element per axis",
            )
        self.require_parameter("steps", 0 not in self.steps, "not contain 0")
        return self.derive_result_type(
            (slot, None if selected_indices is None else len(selected_indices))
            for slot, selected_indices in self.get_ranges().items()
        )


@define_layer
class PadLayer(PureLayer):
    """Pads `axes`. `pads` lists all starts, then all ends; negative values crop.

    The optional second operand is the scalar fill value for mode `constant` (default: zero).
    """

    name = "barracuda.pad"

    input = operand_def()
    fill_and_dynamic_values = var_operand_def()
    result = result_def()

    axes = declare_slots_parameter()
    pads = declare_dynamic_ints_parameter()
    mode = declare_string_parameter(["constant", "reflect", "edge", "wrap"], "constant")

    def get_dynamic_operand_count(self) -> int:
        return self.pads.count(None)

    @property
    def fill_value(self) -> SSAValue | None:
        return self.operands[1] if len(self.tensor_operands) > 1 else None

    def verify_structure(self) -> None:
        super().verify_structure()
        trailing_operand_count, dynamic_operand_count = (
            len(self.fill_and_dynamic_values),
            self.get_dynamic_operand_count(),
        )
        if trailing_operand_count - dynamic_operand_count not in (0, 1):
            raise VerifyException(
                f"requires an optional fill value and {dynamic_operand_count} scalar operand(s),"
                f" one for each `?`, got {trailing_operand_count} operand(s) after the input"
            )
        require_dynamic_values(
            self.fill_and_dynamic_values[trailing_operand_count - dynamic_operand_count :]
        )

    def get_padding_by_slot(self) -> dict[int, tuple[int, int]] | None:
        """Return the (leading, trailing) padding of each padded slot; None if any is dynamic."""
        static_pads = [pad for pad in self.pads if pad is not None]
        if len(static_pads) != len(self.pads):
            return None
        paddings = zip(static_pads, static_pads[len(self.axes) :])
        return {slot: padding for slot, padding in zip(self.axes, paddings) if any(padding)}

    def infer_result_types(self) -> list[ResultType]:
        self.require_parameter(
            "pads", len(self.pads) == 2 * len(self.axes), "have two elements per axis"
        )
        require_same_dtype(*self.tensor_operands)
        for value in self.tensor_operands[1:]:
            require_slots(value, (), "operand 'fill_value'")
        shape = get_ranked_shape(self.input)
        size_terms_per_axis = zip(
            (shape[axis] for axis in self.axes), self.pads, self.pads[len(self.axes) :]
        )
        result_sizes = [
            None if None in size_terms else sum(filter(None, size_terms))
            for size_terms in size_terms_per_axis
        ]
        return self.derive_result_type(zip(self.axes, result_sizes))
