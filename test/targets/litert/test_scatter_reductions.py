"""A scatter reduction that has no decomposition is rejected."""

import pytest

import opt_tool
from support.round_trips import build_model


@pytest.mark.parametrize("op_type", ["ScatterND", "ScatterElements"])
def test_mean_reduction_is_rejected(op_type, tmp_path):
    model = build_model(
        f"""g (float[4,1] x, int64[2,1] indices, float[2,1] updates) => (y) {{
            y = {op_type}<reduction = "mean">(x, indices, updates)
        }}""",
        opset=29,
    )
    with pytest.raises(opt_tool.UnsupportedError, match="reduction=mean"):
        opt_tool.save(opt_tool.load(model), tmp_path / "model.tflite")
