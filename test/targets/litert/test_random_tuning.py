"""The tuning rules for convolutions match ONNX Runtime on random geometries."""

import random

import pytest
from ai_edge_litert.interpreter import Interpreter

import opt_tool
from opt_tool.targets.litert.xnnpack import padding_taps, size_budget, tap_packing, winograd
from support.float16_models import convert_to_float16
from support.round_trips import build_model

SEED_COUNT = 25


def build_conv_model(
    rng,
    *,
    kernel_shape,
    strides,
    dilations=(1, 1),
    input_channel_counts=(1, 3),
    output_channel_count=5,
    group_count=1,
):
    """Build a convolution with random pads, input size, batch size, bias and activation."""
    window_sizes = [(size - 1) * dilation + 1 for size, dilation in zip(kernel_shape, dilations)]
    pads = [rng.randrange(size + 1) for size in window_sizes * 2]
    height, width = (
        max(size - pads[axis] - pads[axis + 2], 1) + rng.choice([0, 1, 2, 9])
        for axis, size in enumerate(window_sizes)
    )
    input_channel_count, has_bias = rng.choice(input_channel_counts), rng.random() < 0.7
    return build_model(
        f"""g (float[{rng.choice("12N")},{input_channel_count * group_count},{height},{width}] x)
        => (y)
        <float[{output_channel_count},{input_channel_count},{kernel_shape[0]},{kernel_shape[1]}] w,
         float[{output_channel_count}] bias>
        {{ a = Conv<pads={pads}, strides={list(strides)}, dilations={list(dilations)},
                    group={group_count}>(x, w {", bias" * has_bias})
           y = {rng.choice(["Identity", "Relu"])}(a) }}""",
        signed=("w",),
    )


def check_tuned_model(proto, passes="layout-nhwc"):
    """Check the .tflite file of `proto`, and return whether tuning changed the IR."""
    model = opt_tool.compile(opt_tool.load(proto), f"{passes},litert-types")
    tuned_model = opt_tool.compile(model, "litert-tune")
    opt_tool.check(opt_tool.compile(opt_tool.load(proto), passes), format="tflite")
    return opt_tool.to_text(tuned_model) != opt_tool.to_text(model)


def test_omitting_padding_taps_preserves_results(monkeypatch):
    rng, rewritten_count = random.Random(0), 0
    # Random costs can select any tiling. An unsplit kernel always has the highest cost.
    monkeypatch.setattr(
        padding_taps, "_estimate_split_cost", lambda _, tiles, __: rng.random() + (len(tiles) == 1)
    )
    for _ in range(SEED_COUNT):
        group_count = rng.choice([1, 1, 1, 2])
        proto = build_conv_model(
            rng,
            kernel_shape=rng.choices([1, 2, 3, 4], k=2),
            strides=rng.choices([1, 1, 2, 3], k=2),
            dilations=rng.choices([1, 1, 2, 5], k=2),
            output_channel_count=group_count * rng.choice([1, 3]),
            group_count=group_count,
        )
        rewritten_count += check_tuned_model(
            convert_to_float16(proto) if rng.random() < 0.2 else proto
        )
    assert rewritten_count > SEED_COUNT / 2


def test_depthwise_tiling_preserves_results():
    rng, rewritten_count = random.Random(0), 0
    for _ in range(SEED_COUNT):
        proto = build_conv_model(
            rng,
            kernel_shape=rng.choices([1, 2, 5, 7], k=2),
            strides=rng.choices([1, 1, 2], k=2),
            dilations=rng.choices([1, 2, 3], k=2),
            input_channel_counts=[1],
            output_channel_count=rng.choice([8, 8, 16]),
            group_count=8,
        )
        passes = rng.choice(["layout-nhwc", "enable-fast-math,layout-nhwc"])
        rewritten_count += check_tuned_model(
            convert_to_float16(proto) if rng.random() < 0.3 else proto, passes
        )
    assert rewritten_count > SEED_COUNT / 2


def test_packing_taps_preserves_results(monkeypatch):
    rng, rewritten_count = random.Random(0), 0
    monkeypatch.setattr(tap_packing, "_estimate_packed_cost", lambda *_: rng.random())
    monkeypatch.setattr(tap_packing, "get_operator_cost", lambda _: 0)
    for _ in range(SEED_COUNT):
        proto = build_conv_model(
            rng,
            kernel_shape=[rng.choice([1, 2, 6]), rng.choice([4, 6, 12])],
            strides=[rng.choice([1, 1, 1, 2]), rng.choice([1, 2, 4])],
            output_channel_count=rng.choice([1, 1, 3]),
        )
        rewritten_count += check_tuned_model(proto)
    assert rewritten_count > SEED_COUNT * 0.8


def test_winograd_variants_preserve_results(monkeypatch):
    rng, selected_variants = random.Random(0), []

    def select_random_variants(variants_by_layer, _):
        variant_by_layer = {
            layer: variant
            for layer, variants in variants_by_layer.items()
            for variant in rng.sample(variants, len(variants))
            if variant.rule.keywords.get("transforms")
        }
        selected_variants.extend(variant_by_layer.values())
        return variant_by_layer

    monkeypatch.setattr(winograd, "MIN_SPEEDUP", 0)
    monkeypatch.setattr(size_budget, "_select_variants", select_random_variants)
    for _ in range(SEED_COUNT):
        proto = build_conv_model(
            rng,
            kernel_shape=rng.choices([2, 3, 3, 4, 5], k=2),
            strides=rng.choices([1, 1, 1, 2], k=2),
        )
        model = opt_tool.compile(opt_tool.load(proto), "enable-fast-math,layout-nhwc")
        opt_tool.check(model, format="tflite")
    transforms = {
        transform
        for variant in selected_variants
        for transform in variant.rule.keywords["transforms"]
    }
    assert transforms == {(axis, point_count) for axis in (0, 1) for point_count in (4, 5, 6)}


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("passes", ["layout-nhwc", "enable-fast-math,layout-nhwc"])
def test_tuned_float16_weights_run_on_xnnpack(passes, is_quantized, tmp_path):
    proto = build_model(
        """g (float[1,128,4,48] x) => (y) <float[128,128,3,3] w, float[128] bias>
        { y = Conv<pads=[1,1,1,1]>(x, w, bias) }""",
        signed=("w",),
    )
    if is_quantized:
        model = opt_tool.compile(opt_tool.load(proto), f"{passes},quantize-fp16")
    else:
        model = opt_tool.compile(opt_tool.load(convert_to_float16(proto)), passes)
    opt_tool.check(model, format="tflite")
    opt_tool.save(model, tmp_path / "model.tflite")
    interpreter = Interpreter(str(tmp_path / "model.tflite"))
    interpreter.allocate_tensors()
    operator_names = [operator["op_name"] for operator in interpreter._get_ops_details()]
    assert operator_names.count("CONV_2D") > 1
    assert operator_names.count("DELEGATE") == 1


def test_variant_selection_prefers_small_variants_of_many_layers():
    variants = [size_budget.RewriteVariant(33, 33, None), size_budget.RewriteVariant(50, 100, None)]
    variant_by_layer = size_budget._select_variants(dict.fromkeys("abc", variants), 170)
    assert sorted(variant.added_bytes for variant in variant_by_layer.values()) == [33, 33, 100]
