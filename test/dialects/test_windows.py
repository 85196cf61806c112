"""Resolution of SAME padding."""

import pytest

from opt_tool.dialects.core.dims import make_symbol
from opt_tool.dialects.core.windows import Window


@pytest.mark.parametrize(
    ("kernel_size", "stride", "input_size", "auto_pad", "expected_pads"),
    [
        (3, 2, 8, "SAME_UPPER", (0, 1)),
        (3, 2, 8, "SAME_LOWER", (1, 0)),
        (3, 2, 7, "SAME_UPPER", (1, 1)),
        (1, 4, 8, "SAME_UPPER", (0, 0)),
        (4, 1, None, "SAME_UPPER", (1, 2)),
        (3, 2, make_symbol("H") * 2, "SAME_UPPER", (0, 1)),
        (3, 2, make_symbol("H"), "SAME_UPPER", None),
        (3, 2, None, "SAME_UPPER", None),
    ],
)
def test_resolve_auto_pad_returns_explicit_pads(
    kernel_size, stride, input_size, auto_pad, expected_pads
):
    window = Window((kernel_size,), (stride,), (1,), (0, 0), auto_pad).resolve_auto_pad(
        [input_size]
    )
    assert (window and window.pads) == expected_pads
