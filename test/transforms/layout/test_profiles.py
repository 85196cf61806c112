"""Layout assignment and lowering use the target profile that the module records."""

from dataclasses import replace
from math import inf

import pytest

import opt_tool
from opt_tool.dialects.barracuda.slots import get_non_unit_slots
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.tensors import get_ranked_shape
from opt_tool.dialects.onnx.axis_rules import Penalty
from opt_tool.transforms.target_profile import CPU_PROFILE, get_profile, set_profile
from support.round_trips import build_model

RELU_MODEL_TEXT = "g (float[2] x) => (y) { y = Relu(x) }"
PER_HEAD_MATMUL_MODEL_TEXT = """g (float[1,5,8] x) => (y)
    <float[8,64] w, int64[4] shape = {1,5,2,32}> {
    a = MatMul(x, w)
    b = Reshape(a, shape)
    y = Transpose<perm=[0,2,1,3]>(b)
}"""
RANK_6_TRANSPOSE_MODEL_TEXT = "g (float[2,3,4,5,6,7] x) => (y) { y = Transpose(x) }"


def load_model_with_profile(model_text, **profile_fields):
    model = opt_tool.load(build_model(model_text))
    if profile_fields:
        set_profile(model.module, replace(CPU_PROFILE, **profile_fields))
    return model


def get_compiled_layers(model, layer_kind):
    return [
        op for op in opt_tool.compile(model).module.walk() if op.name == f"barracuda.{layer_kind}"
    ]


def test_profile_is_preserved_by_compilation_and_round_trip():
    profile_fields = {
        "name": "example",
        "layout_costs": {Penalty.NONE: 0, Penalty.CRD_MODE: 0.1},
        "max_rank": 4,
        "dtypes": frozenset({"float32", "bool"}),
        "tile_width": 8,
    }
    ir_text = opt_tool.to_text(
        opt_tool.compile(load_model_with_profile(RELU_MODEL_TEXT, **profile_fields))
    )
    profile = get_profile(opt_tool.parse(ir_text).module)
    assert {name: getattr(profile, name) for name in profile_fields} == profile_fields


def test_default_profile_is_not_recorded():
    model = load_model_with_profile(RELU_MODEL_TEXT, max_rank=4)
    set_profile(model.module, CPU_PROFILE)
    assert get_profile(model.module) is CPU_PROFILE
    assert opt_tool.to_text(model) == opt_tool.to_text(load_model_with_profile(RELU_MODEL_TEXT))


@pytest.mark.parametrize(
    "profile_fields",
    [
        {"layout_costs": {**CPU_PROFILE.layout_costs, Penalty.PER_HEAD_MATMUL: 1.5}},
        {"layout_costs": {**CPU_PROFILE.layout_costs, Penalty.PER_HEAD_MATMUL: inf}},
        {"tile_width": 64},
    ],
)
def test_profile_replaces_per_head_matmul_with_transpose(profile_fields):
    assert not get_compiled_layers(load_model_with_profile(PER_HEAD_MATMUL_MODEL_TEXT), "transpose")
    assert (
        len(
            get_compiled_layers(
                load_model_with_profile(PER_HEAD_MATMUL_MODEL_TEXT, **profile_fields), "transpose"
            )
        )
        == 1
    )


@pytest.mark.parametrize(("profile_fields", "expected_rank"), [({}, 6), ({"max_rank": 4}, 4)])
def test_max_rank_limits_transposes(profile_fields, expected_rank):
    transpose_ops = get_compiled_layers(
        load_model_with_profile(RANK_6_TRANSPOSE_MODEL_TEXT, **profile_fields), "transpose"
    )
    ranks = [len(get_non_unit_slots(get_ranked_shape(op.result))) for op in transpose_ops]
    assert max(ranks) == expected_rank


@pytest.mark.parametrize(
    ("original_text", "replacement_text", "message"),
    [
        ("max_rank = 4", "max_rank = 3", r"max_rank \(3\) must be from 4 to 8"),
        ("tile_width = 32", "tile_width = 0", r"tile_width \(0\) must be positive"),
        ("tile_width", "tile_size", "field 'tile_width' must be"),
        ("crd_mode", "dcr_mode", "unknown layout cost 'dcr_mode'"),
    ],
)
def test_invalid_profile_is_rejected(original_text, replacement_text, message):
    ir_text = opt_tool.to_text(load_model_with_profile(RELU_MODEL_TEXT, max_rank=4))
    with pytest.raises(InputError, match=message):
        opt_tool.compile(opt_tool.parse(ir_text.replace(original_text, replacement_text)))
