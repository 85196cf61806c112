"""LSTM, GRU and RNN on LiteRT, with seeded combinations of options and dynamic sizes."""

import numpy as np
import pytest

import opt_tool
from support.litert_files import get_operator_names
from support.litert_runs import assert_litert_matches, make_normal_array, open_litert_runner
from support.round_trips import build_model, run_model

GATE_COUNT_BY_OP_TYPE = {"LSTM": 4, "GRU": 3, "RNN": 1}


def build_random_layer(seed):
    """Return the model, and `make_feeds(step_count, batch_size)`, which creates its inputs."""
    rng, op_type = np.random.default_rng(seed), list(GATE_COUNT_BY_OP_TYPE)[seed % 3]
    direction = rng.choice(["forward", "reverse", "bidirectional"])
    direction_count, gate_row_count = (
        1 + (direction == "bidirectional"),
        4 * GATE_COUNT_BY_OP_TYPE[op_type],
    )
    length_dim, batch_dim = rng.choice(["T", "T", "5"]), rng.choice(["N", "2", "1"])
    shape_by_name = {
        "x": (length_dim, batch_dim, 3),
        "w": (direction_count, gate_row_count, 3),
        "r": (direction_count, gate_row_count, 4),
    }
    optional_shape_by_name = {
        "b": (direction_count, 2 * gate_row_count),
        "lengths": (batch_dim,),
        "h": (direction_count, batch_dim, 4),
    }
    if op_type == "LSTM":
        optional_shape_by_name |= {"c": (direction_count, batch_dim, 4), "p": (direction_count, 12)}
    shape_by_name |= {
        name: shape for name, shape in optional_shape_by_name.items() if rng.random() < 0.6
    }
    constant_names = [name for name in "wrbp" if name in shape_by_name and rng.random() < 0.7]
    input_names = [name for name in shape_by_name if name not in constant_names]

    def format_declarations(names):
        type_by_name = {name: "int32" if name == "lengths" else "float" for name in names}
        return ", ".join(
            f"{type_by_name[name]}[{','.join(map(str, shape_by_name[name]))}] {name}"
            for name in names
        )

    operands = ", ".join(
        name if name in shape_by_name else '""' for name in ("x", "w", "r", *optional_shape_by_name)
    )
    result_names = ["y", "last_h", "last_c"][: 2 + (op_type == "LSTM")]
    gru_attribute = f", linear_before_reset = {seed // 3 % 2}" if op_type == "GRU" else ""
    model_text = f"""g ({format_declarations(input_names)})
        => ({", ".join(result_names[seed % 5 == 0 :])})
        <{format_declarations(constant_names)}> {{
        {", ".join(result_names)} =
            {op_type}<hidden_size = 4, direction = "{direction}"{gru_attribute}>
            ({operands}) }}"""

    def make_feeds(step_count, batch_size):
        size_by_symbol = {"T": step_count, "N": batch_size}
        feeds = {
            name: 0.3
            * make_normal_array(
                *(int(size_by_symbol.get(size, size)) for size in shape_by_name[name])
            )
            for name in input_names
        }
        if "lengths" in feeds:
            lengths = rng.integers(1, len(feeds["x"]), len(feeds["lengths"]), endpoint=True)
            feeds["lengths"] = lengths.astype(np.int32)
        return feeds

    return build_model(model_text.replace("<>", ""), 21, signed=constant_names), make_feeds


@pytest.mark.parametrize("seed", range(18))
def test_recurrent_layer_matches_at_every_size(seed):
    proto, make_feeds = build_random_layer(seed)
    assert_litert_matches(proto, make_feeds(7, 3), make_feeds(1, 1), make_feeds(35, 2))


def build_lstm(input_dims, layout=0):
    model_text = f"""g (float[{input_dims}] x) => (y, h) <float[2,16,3] w, float[2,16,4] r> {{
        y, h = LSTM<hidden_size = 4, direction = "bidirectional", layout = {layout}>(x, w, r) }}"""
    return build_model(model_text, 21, signed=("w", "r"))


def test_batch_major_layout_matches_time_major():
    """ONNX Runtime does not support layout=1."""
    x = make_normal_array(20, 2, 3)
    y, h = run_model(build_lstm("T,N,3"), {"x": x})
    with open_litert_runner(build_lstm("N,T,3", layout=1)) as runner:
        actual = runner.run_in_original_order({"x": x.transpose(1, 0, 2).copy()})
    np.testing.assert_allclose(actual["y"], y.transpose(2, 0, 1, 3), atol=1e-5, strict=True)
    np.testing.assert_allclose(actual["h"], h.transpose(1, 0, 2), atol=1e-5, strict=True)


@pytest.mark.parametrize(("sequence_length", "loop_count"), [(8, 0), (5000, 2)])
def test_only_long_sequence_becomes_loop(sequence_length, loop_count, tmp_path):
    proto, tflite_path = build_lstm(f"{sequence_length},1,3"), tmp_path / "model.tflite"
    opt_tool.save(opt_tool.compile(opt_tool.load(proto)), tflite_path)
    assert get_operator_names(tflite_path).count("WHILE") == loop_count
    assert_litert_matches(proto, {"x": make_normal_array(sequence_length, 1, 3)})
