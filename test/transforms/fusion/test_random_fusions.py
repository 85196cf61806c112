"""Fusions preserve the results of random graphs on ONNX Runtime.

Every axis but the batch has size 4, so a constant applied to an incorrect axis still broadcasts.
"""

import random
import re
from string import Template

import pytest

from support.float16_models import convert_to_float16
from support.rewrites import assert_equivalent_after_passes
from support.round_trips import build_model

FUSION_PASSES = (
    "simplify,recognize-spatial,recognize-composites,select-rows-early,fuse-linear,fold-padding"
)
PIPELINES = ["layout-nchw", "layout-nhwc{io=keep}", "optimize-onnx"]

# Templates of ONNX text. X is the previous result, Z any earlier value, and Y the step's result.
# Other uppercase letters are local values. generate_step sets $group and $group_size, and samples
# every other $placeholder from CHOICES_BY_PLACEHOLDER.
# fmt: off
STEP_TEMPLATES = [
    *["Y = $arithmetic(X, $constant)", "Y = $commutative($constant, X)", "Y = Mul(X, $factor)"] * 3,
    *["Y = Conv<group=$group>(X, ${weights}_pointwise_$group_size $bias)",
      "Y = MatMul(X, ${weights}_matrix)"] * 2,
    "Y = Sub($constant, X)",
    "Y = Neg(X)",
    "Y = $commutative(X, Z)",
    "Y = $activation(X)",
    "Y = Transpose<$perm>(X)",
    "Y = BatchNormalization(X, signed_vector, signed_bias, signed_mean, vector)",
    "Y = LayerNormalization<epsilon=0.1>(X, vector)",
    "Y = InstanceNormalization<epsilon=0.1>(X, vector, signed_bias)",
    "Y = $convolution<group=$group, $padding>(X, ${weights}_kernel_$group_size $bias)",
    "A = MatMul(X, signed_matrix)  B = $activation(A)  Y = $commutative(B, $factor)",
    "A = $commutative(X, $factor)  B = $activation(A)  Y = Conv<$padding>(B, signed_kernel)",
    "A = Conv<$padding>(X, signed_expand_3x3)  Y = Conv(A, signed_project_1x1 $bias)",
    """A = Conv(X, signed_expand_1x1)  B = Mul(A, signed_expanded_scale)
       Y = Conv<$padding>(B, signed_project_3x3 $bias)""",
    """A = Pad<$mode>(X, conv_pads $fill)
       Y = Conv<group=$group>(A, ${weights}_kernel_$group_size $bias)""",
    "A = Pad<$mode>(X, pool_pads $fill)  Y = $pool<kernel_shape=[3,3], pads=[1,0,0,1]>(A)",
    """A = Conv<group=$group, pads=[2,2,2,2]>(X, signed_kernel_$group_size)
       Y = Slice(A, $crop, spatial_axes)""",
    """A = ConvTranspose<group=$group>(X, signed_kernel_$group_size $bias)
       Y = Slice(A, $crop, spatial_axes)""",
    "A = Reshape(X, row_shape)  B = Gemm<$gemm>(A, ${weights}_matrix $bias)  Y = Reshape(B, shape)",
    "A = Reshape(X, regrouped_shape)  B = Mul(A, regrouped_scale)  Y = Reshape(B, batch_shape)",
    """A = MatMul(X, signed_wide_matrix)  B, C = Split<axis=3>(A, split_sizes)
       D = Mul(B, $constant)  Y = Sub(D, C)""",
    """A = MatMul(Z, signed_matrix)  B = Transpose<$perm>(A)  C = MatMul($matmul_operands)
       D = Mul(C, $constant)  Y = Tanh(D)""",
    "A = Gather<axis=$axis>(X, index)  B = Shape(Z)  C = Expand(A, B)  Y = Sub(Z, C)",
    "A = Sigmoid(X)  Y = Mul(X, A)",
    "A = Add(X, three)  B = Clip(A, zero, six)  C = Mul($operand, B)  Y = Div(C, six)",
    "A = Softplus(X)  B = Tanh(A)  Y = Mul(B, $operand)",
    "A = Mul($operand, $factor)  Y = Max(X, A)",
    "A = Relu(X)  B = Neg($operand)  C = Relu(B)  D = Mul(C, $constant)  Y = Add(A, D)",
    """A = ReduceMean(X, norm_axes)  B = Sub(X, A)  C = Mul(B, B)  D = ReduceMean(C, norm_axes)
       E = Add(D, half)  F = Sqrt(E)  G = Mul(B, $constant)  Y = Div(G, F)""",
    """R = Reshape(X, group_shape)  A = ReduceMean(R, group_axes)  B = Sub(R, A)  C = Mul(B, B)
       D = ReduceMean(C, group_axes)  E = Add(D, half)  F = Sqrt(E)  G = Div(B, F)
       Y = Reshape(G, batch_shape)""",
]
# A step gets a new copy of each initializer that it reads, unless the name matches shared_*.
INITIALIZERS_TEMPLATE = """
    float zero = {0}; float quarter = {0.25}; float half = {0.5}; float three_halves = {1.5};
    float three = {3}; float six = {6}; float minus_half = {-0.5}; float minus_one = {-1};
    float[4] vector; float[4,1] column; float[4,1,1] channels; float[1,4,1,1] batch_channels;
    float[4,4,4] volume; float[$regrouped] regrouped_scale;
    float[4] signed_vector; float[4] signed_mean; float[4] signed_bias; float[4] shared_bias;
    float[4,1,1] signed_channels; float[4,1,1] shared_channels;
    float[4,4] signed_matrix; float[4,4] shared_matrix; float[4,8] signed_wide_matrix;
    float[4,$group_size,1,1] ${weights}_pointwise_$group_size; float[4,4,3,3] signed_kernel;
    float[4,$group_size,3,3] signed_kernel_$group_size;
    float[4,$group_size,3,3] shared_kernel_$group_size;
    float[12,4,1,1] signed_expand_1x1; float[12,4,3,3] signed_expand_3x3;
    float[4,12,1,1] signed_project_1x1; float[4,12,3,3] signed_project_3x3;
    float[12,1,1] signed_expanded_scale;
    int64[8] conv_pads = {0,0,1,2,0,0,1,0}; int64[8] pool_pads = {0,0,1,0,0,0,0,1};
    int64[2] corner_starts = {0,0}; int64[2] corner_ends = {4,4};
    int64[2] inner_starts = {1,2}; int64[2] inner_ends = {-1,9}; int64[2] spatial_axes = {2,3};
    int64[2] row_shape = {-1,4}; int64[4] shape = {-1,4,4,4}; int64[4] batch_shape = {0,4,4,4};
    int64[4] regrouped_shape = {0,2,8,4}; int64[5] group_shape = {0,2,2,4,4};
    int64[2] split_sizes = {4,4}; int64[1] index = {1}; $norm_axes; $group_axes
"""
CHOICES_BY_PLACEHOLDER = {
    "arithmetic": ["Add", "Sub", "Mul", "Div"],
    "commutative": ["Add", "Mul"],
    "constant": ["three_halves", "minus_half", "vector", "column", "channels", "batch_channels",
                 "volume"],
    "factor": ["quarter", "three_halves", "minus_half", "zero", "signed_vector", "signed_channels",
               "shared_channels"],
    "regrouped": ["2,1,1", "8,1", "4"],
    "weights": ["signed", "signed", "shared"],
    "bias": ["", ", signed_bias", ", shared_bias"],
    "activation": ["Relu", "Relu", "LeakyRelu", "LeakyRelu<alpha=-0.5>", "Tanh", "Elu"],
    "convolution": ["Conv", "Conv", "ConvTranspose"],
    "padding": ["pads=[1,1,1,1]", "pads=[0,2,2,0]", 'auto_pad="SAME_UPPER"'],
    "mode": ['mode="constant"', 'mode="constant"', 'mode="edge"', 'mode="reflect"'],
    "fill": ["", ", zero", ", minus_one"],
    "pool": ["MaxPool", "AveragePool"],
    "crop": ["corner_starts, corner_ends", "inner_starts, inner_ends"],
    "gemm": ["transB=1", "alpha=0.5, beta=2.0"],
    "perm": [f"perm=[0,{axis_order}]" for axis_order in ("2,3,1", "3,1,2", "1,3,2", "2,1,3")],
    "matmul_operands": ["X, B", "B, X"],
    "axis": ["1", "2", "3"],
    "norm_axes": ["int64[1] norm_axes = {1}", "int64[1] norm_axes = {-1}",
                  "int64[2] norm_axes = {2,3}", "int64[2] norm_axes = {1,2}",
                  "int64[3] norm_axes = {1,2,3}"],
    "group_axes": ["int64[3] group_axes = {2,3,4}", "int64[3] group_axes = {1,3,4}",
                   "int64[2] group_axes = {3,4}"],
    "operand": ["X", "X", "Z"],
}
# fmt: on


def generate_step(rng, value_names, initializer_by_name):
    """Return the nodes of a random step, and add to `value_names` and `initializer_by_name`."""
    group_count = rng.choice([1, 2, 4])
    choice_by_placeholder = {
        placeholder: rng.choice(options) for placeholder, options in CHOICES_BY_PLACEHOLDER.items()
    }
    choice_by_placeholder |= {"group": group_count, "group_size": 4 // group_count}
    nodes, step_index = (
        Template(rng.choice(STEP_TEMPLATES)).substitute(choice_by_placeholder),
        len(value_names),
    )
    new_name_by_name = {name: f"{name}{step_index}" for name in re.findall(r"\b[A-Z]\b", nodes)}
    new_name_by_name |= {"X": value_names[-1], "Z": rng.choice(value_names)}
    for declaration in Template(INITIALIZERS_TEMPLATE).substitute(choice_by_placeholder).split(";"):
        tensor_type, name, *value_tokens = declaration.split()
        if re.search(rf"\b{name}\b(?!=)", nodes):
            new_name_by_name[name] = (
                name if name.startswith("shared") else f"{name}_step{step_index}"
            )
            initializer_by_name[new_name_by_name[name]] = " ".join(
                [tensor_type, new_name_by_name[name], *value_tokens]
            )
    value_names.append(f"Y{step_index}")
    return re.sub(r"\w+", lambda match: new_name_by_name.get(match[0], match[0]), nodes)


def build_random_model(seed, dtype):
    rng, value_names, initializer_by_name = random.Random(seed), ["x"], {}
    nodes = "\n".join(
        generate_step(rng, value_names, initializer_by_name) for _ in range(rng.randint(2, 7))
    )
    intermediate_names = re.findall(r"\b([B-DY]\d+) =", nodes)
    output_names = dict.fromkeys(
        [value_names[-1], *rng.sample(intermediate_names, rng.choice([0, 0, 1]))]
    )
    signature = f"(float[{rng.choice('N2')},4,4,4] x) => ({', '.join(output_names)})"
    model = build_model(
        f"g {signature} <{', '.join(initializer_by_name.values())}> {{ {nodes} }}",
        opset=21,
        signed=[name for name in initializer_by_name if name.startswith(("signed", "shared"))],
    )
    return convert_to_float16(model) if dtype == "float16" else model


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 2e-2)])
def test_fusions_preserve_results_and_remove_ops(dtype, tolerance):
    removed_op_count = 0
    for seed in range(100):
        model = build_random_model(seed, dtype)
        remaining_op_types = assert_equivalent_after_passes(FUSION_PASSES, model, tolerance).split()
        removed_op_count += len(model.graph.node) - len(remaining_op_types)
    assert removed_op_count > 150


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_pipelines_preserve_results(pipeline):
    for seed in range(100, 140):
        assert_equivalent_after_passes(pipeline, build_random_model(seed, "float32"), 1e-4)
