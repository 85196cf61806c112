"""The geometry of sliding windows and resampling, which both dialects share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opt_tool.dialects.core.dims import Dim

COORDINATE_MODES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
)
"""The values of Resize's `coordinate_transformation_mode` that layers support."""


class Window(NamedTuple):
    """A sliding window. Tuples are per spatial axis; `pads` lists all starts, then all ends."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    auto_pad: str = "NOTSET"  # SAME_UPPER or SAME_LOWER where the pads depend on run-time sizes
    ceil_mode: bool = False

    def get_effective_size(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1

    def get_padding(self, axis: int) -> tuple[int, int]:
        return self.pads[axis], self.pads[axis + len(self.kernel)]

    def is_identity(self, axis: int) -> bool:
        """Whether the window has size 1, stride 1 and no padding along `axis`."""
        return self.kernel[axis] == self.strides[axis] == 1 and self.get_padding(axis) == (0, 0)

    def select_axes(self, *axes: int | None) -> Window:
        """Return the window restricted to `axes`. None inserts an identity axis."""

        def select_axis_values(values: tuple[int, ...], default: int) -> tuple[int, ...]:
            return tuple(default if axis is None else values[axis] for axis in axes)

        return self._replace(
            kernel=select_axis_values(self.kernel, 1),
            strides=select_axis_values(self.strides, 1),
            dilations=select_axis_values(self.dilations, 1),
            pads=select_axis_values(self.pads, 0)
            + select_axis_values(self.pads[len(self.kernel) :], 0),
        )

    def get_parameters(self) -> dict[str, Any]:
        """Return the layer parameters `strides`, `dilations` and `pads`. Defaults are empty."""
        return {
            "strides": self.strides,
            "dilations": self.dilations if max(self.dilations) > 1 else (),
            "pads": self.pads if any(self.pads) else (),
        }

    def get_same_padding(self, axis: int, input_size: Dim) -> Dim:
        """Return the total padding for ceil(`input_size` / stride) windows; negative to crop."""
        stride = self.strides[axis]
        return (
            ((input_size + stride - 1) // stride - 1) * stride
            + self.get_effective_size(axis)
            - input_size
        )

    def resolve_auto_pad(self, input_sizes: Sequence[Dim | None]) -> Window | None:
        """Resolve SAME to explicit pads; None if the pads depend on dynamic `input_sizes`."""
        total_pads = []
        for axis, input_size in enumerate(input_sizes):
            if self.strides[axis] == 1:
                input_size = 1  # the padding is the same for every size
            total_pad = None if input_size is None else self.get_same_padding(axis, input_size)
            if not isinstance(total_pad, int):
                return None
            total_pads.append(max(total_pad, 0))
        pads = split_padding(total_pads, self.auto_pad)
        return self._replace(pads=pads, auto_pad="NOTSET", ceil_mode=False)

    def infer_output_size(self, axis: int, input_size: Dim) -> Dim:
        stride = self.strides[axis]
        if self.auto_pad != "NOTSET":
            return (input_size + stride - 1) // stride
        leading_pad, trailing_pad = self.get_padding(axis)
        end_offset = trailing_pad - self.get_effective_size(axis)
        if self.ceil_mode:  # a partial last window counts unless it starts in the padding
            end_offset = min(end_offset + stride - 1, -1)
        return (input_size + leading_pad + end_offset) // stride + 1

    def infer_transposed_size(self, axis: int, input_size: Dim, output_padding: int) -> Dim:
        return (
            (input_size - 1) * self.strides[axis]
            + self.get_effective_size(axis)
            + output_padding
            - sum(self.get_padding(axis))
        )

    def find_error(self) -> str | None:
        """Return a message that describes the first invalid parameter, or None."""
        spatial_rank = len(self.kernel)
        for field_name in ("kernel", "strides", "dilations", "pads"):
            field_values, expected_count = (
                getattr(self, field_name),
                2 * spatial_rank if field_name == "pads" else spatial_rank,
            )
            if len(field_values) != expected_count:
                return (
                    f"'{field_name}' must have {expected_count} elements, got {list(field_values)}"
                )
            if field_name != "pads" and field_values and min(field_values) < 1:
                return f"'{field_name}' must be positive, got {list(field_values)}"
        return None


def split_padding(total_pads: list[int], auto_pad: str) -> tuple[int, ...]:
    """Split `total_pads` into starts and ends. SAME_UPPER adds an odd remainder at the end."""
    leading_pads = [
        total_pad // 2 if auto_pad == "SAME_UPPER" else total_pad - total_pad // 2
        for total_pad in total_pads
    ]
    return (
        *leading_pads,
        *(total_pad - leading_pad for total_pad, leading_pad in zip(total_pads, leading_pads)),
    )


def scale_size_in_float32(size: int, scale: float) -> int:
    """Return the truncated float32 product of `size` and `scale`, as runtimes compute it."""
    return int(np.float32(size) * np.float32(scale))
