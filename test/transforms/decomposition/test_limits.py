"""Decompositions of large layers produce small files, or are rejected before allocating memory."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import opt_tool
from opt_tool.dialects.core.diagnostics import UnsupportedError
from support.round_trips import parse_model, run_model


def save_model(model_text, output_path):
    opt_tool.save(
        opt_tool.compile(opt_tool.load(parse_model(model_text)), "layout-nhwc{io=keep}"),
        output_path,
    )


def format_model_text(input_shape, body):
    result_dims = ",".join("?" * len(input_shape))
    return f"g (float{list(input_shape)} x) => (float[{result_dims}] y) {{ {body} }}"


def format_pad_nodes(mode, leading_pad, trailing_pad):
    pads = f"[0,{leading_pad},0,{trailing_pad}]"
    return f'p = Constant<value_ints={pads}>() y = Pad<mode="{mode}">(x, p)'


def format_resize_nodes(attributes, output_width):
    return f"s = Constant<value_ints=[1,1,1,{output_width}]>() y = Resize<{attributes}>(x, , , s)"


PADDED_POOL_NODE = "y = AveragePool<kernel_shape=[3,3], pads=[2,0,0,2]>(x)"
ANTIALIAS_ATTRIBUTES = 'mode="linear", antialias=1'


@pytest.mark.parametrize("suffix", ["tflite", "nn"])
@pytest.mark.parametrize(
    ("input_shape", "body"),
    [
        ((40_000, 40_000), "y = Trilu(x)"),
        ((1, 10**9), format_pad_nodes("wrap", 3, 9)),
        ((1, 1, 40_000, 40_000), PADDED_POOL_NODE),
        ((1, 1, 1, 40_000), format_resize_nodes(ANTIALIAS_ATTRIBUTES, 2)),
        ((1, 3, 2, 2), "y = LRN<size=1000000001>(x)"),
    ],
)
def test_large_layer_produces_small_file(tmp_path, suffix, input_shape, body):
    save_model(format_model_text(input_shape, body), output_path := tmp_path / f"model.{suffix}")
    assert output_path.stat().st_size < 1_000_000


@pytest.mark.parametrize("suffix", ["tflite", "nn"])
@pytest.mark.parametrize(
    ("input_shape", "body"),
    [
        ((2, 10**9), "y = Trilu(x)"),
        ((1, 4), format_pad_nodes("wrap", 10**9, 0)),
        ((1, 1, 1, 3), format_resize_nodes('mode="cubic"', 10**9)),
        ((1, 1, 1, 3), format_resize_nodes('mode="nearest"', 10**9)),
        ((1, 1, 3000, 3000), "y = AveragePool<kernel_shape=[1000,1000], dilations=[2,2]>(x)"),
        ((1, 10**9), "y = Hardmax(x)"),
    ],
)
def test_layer_above_limit_is_rejected(tmp_path, suffix, input_shape, body):
    with pytest.raises(UnsupportedError, match="the limit is"):
        save_model(format_model_text(input_shape, body), tmp_path / f"model.{suffix}")


@pytest.mark.parametrize(
    ("input_shape", "body"),
    [
        ((600, 700), "k = Constant<value_int=-5>() y = Trilu(x, k)"),
        ((600, 700), "k = Constant<value_int=9>() y = Trilu<upper=0>(x, k)"),
        *(((1, 300_000), format_pad_nodes(mode, 3, 9)) for mode in ("reflect", "edge", "wrap")),
        ((1, 1, 600, 700), PADDED_POOL_NODE),
        ((1, 1, 1, 500), format_resize_nodes(ANTIALIAS_ATTRIBUTES, 7)),
    ],
)
def test_large_layer_decomposition_matches_reference(tmp_path, input_shape, body):
    save_model(
        model_text := format_model_text(input_shape, body), output_path := tmp_path / "model.tflite"
    )
    x = np.random.default_rng(0).random(input_shape, np.float32)
    actual = Interpreter(str(output_path)).get_signature_runner()(x=x)["y"]
    np.testing.assert_allclose(
        actual, run_model(parse_model(model_text), {"x": x})[0], rtol=1e-5, strict=True
    )
