"""A depthwise convolution with a computed bias reads only its receptive field."""

import numpy as np
import pytest

from support.litert_runs import assert_litert_matches, make_normal_array
from support.round_trips import build_model


@pytest.mark.parametrize("kernel_width", [1, 2, 7, 16])
def test_nan_is_limited_to_receptive_field_with_computed_bias(kernel_width):
    source_proto = build_model(f"""g (float[1,3,40] x, float[3] bias) => (y)
        <float[3,1,{kernel_width}] weights> {{ y = Conv<group=3>(x, weights, bias) }}""")
    x = make_normal_array(1, 3, 40)
    x[0, 1, 20] = np.nan
    assert_litert_matches(source_proto, {"x": x, "bias": make_normal_array(3)})
