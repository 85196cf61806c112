"""Boundary cases of operators, compiled and compared with ONNX Runtime."""

import contextlib
import itertools

import numpy as np
import pytest
from onnx import numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import opt_tool
from opt_tool.dialects.core.diagnostics import InputError, UnsupportedError
from support.rewrites import compile_to_onnx, get_ir_op_types
from support.round_trips import build_model, get_op_types, parse_model, run_model

PIPELINES = ("layout-nhwc{io=keep}", "optimize-onnx")


def make_random_array(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def assert_same_results(model, *feed_sets, rtol=1e-5, atol=1e-6):
    for passes in PIPELINES:
        compiled_model = compile_to_onnx(model, passes)
        for feeds in feed_sets:
            for actual, expected in zip(
                run_model(compiled_model, feeds), run_model(model, feeds), strict=True
            ):
                np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, strict=True)


@pytest.mark.parametrize("last_size", [-1, 12])
def test_computed_zero_in_reshape_copies_size(last_size):
    model = build_model(f"""g (float[2,3,4] x, float[M] z) => (y) <int64[1] k = {{{last_size}}}> {{
        n = Shape<end=1>(z) s = Concat<axis=0>(n, k) r = Reshape(x, s) y = Softmax(r) }}""")
    assert_same_results(
        model, *({"x": make_random_array(2, 3, 4), "z": make_random_array(m)} for m in (0, 2))
    )


def test_computed_zero_in_reshape_of_empty_operand_copies_size():
    model = build_model("""g (float[3,N] x) => (y) <int64[1] minus_one = {-1}> {
        n = Shape<start=1>(x) s = Concat<axis=0>(n, minus_one) r = Reshape(x, s) y = Shape(r) }""")
    assert_same_results(model, {"x": make_random_array(3, 0)}, {"x": make_random_array(3, 2)})


@pytest.mark.parametrize("seed", range(12))
def test_reshape_to_permuted_sizes_matches_for_zero_dimensions(seed):
    rng = np.random.default_rng(seed)
    axes = rng.permutation(3)
    shape_operands = [f"s{axis}" for axis in axes]
    if seed % 3:
        shape_operands[:2] = ["size_product"] if seed % 3 == 1 else [shape_operands[0], "minus_one"]
    shape_nodes = " ".join(f"s{axis} = Shape<start={axis}, end={axis + 1}>(x)" for axis in range(3))
    model = build_model(f"""g (float[A,B,C] x) => (y) <int64[1] minus_one = {{-1}}> {{
        {shape_nodes}
        size_product = Mul(s{axes[0]}, s{axes[1]})
        s = Concat<axis=0>({", ".join(shape_operands)})
        r = Reshape(x, s)
        y = Shape(r) }}""")
    feed_sets = []
    for shape in itertools.product((0, 2), (0, 3), (0, 4)):
        # Reshape fails if the target shape has a different element count
        with contextlib.suppress(Fail):
            run_model(model, {"x": make_random_array(*shape)})
            feed_sets.append({"x": make_random_array(*shape)})
    assert len(feed_sets) > 1
    assert_same_results(model, *feed_sets)


@pytest.mark.parametrize(
    ("producer_node", "reshape_op"),
    [
        ("Relu(x)", "Reshape<allowzero=1>"),
        ("Conv<strides=[2]>(x, w)", "Reshape"),
    ],
)
def test_reshape_size_stays_symbolic_if_zero_is_not_copied(producer_node, reshape_op):
    model = build_model(f"""g (float[1,3,N] x) => (y)
        <float[3,3,3] w, int64[1] minus_one = {{-1}}> {{
        c = {producer_node}
        n = Shape<start=2>(c)
        s = Concat<axis=0>(n, minus_one)
        r = {reshape_op}(c, s)
        y = Shape<start=1>(r) }}""")
    assert get_ir_op_types("simplify", model) == ""


def test_reshape_of_broadcast_to_an_operand_size_keeps_its_symbol():
    model = build_model("""g (float[N,2,3] x, float[M,2,3] z) => (y) <int64[1] minus_one = {-1}> {
        a = Add(x, z)
        n = Shape<end=1>(x)
        s = Concat<axis=0>(n, minus_one)
        r = Reshape(a, s)
        y = Softmax(r) }""")
    assert "Max" not in get_op_types(compile_to_onnx(model, "layout-nhwc"))
    size_pairs = [(2, 1), (1, 2), (2, 2)]
    assert_same_results(
        model,
        *(
            {"x": make_random_array(n, 2, 3), "z": make_random_array(m, 2, 3)}
            for n, m in size_pairs
        ),
    )


@pytest.mark.parametrize("equation", ["ij,jk->ik", "ij,jk->", "ij,jk->ki"])
@pytest.mark.parametrize(
    ("lhs_dim", "rhs_dim", "size_pairs"),
    [
        ("N", "M", [(1, 3), (3, 1), (3, 3), (1, 1)]),
        ("N", "3", [(1, 3), (3, 3)]),
        ("1", "M", [(1, 3), (1, 1)]),
        ("3", "1", [(3, 1)]),
    ],
)
def test_einsum_broadcasts_contracted_axis(equation, lhs_dim, rhs_dim, size_pairs):
    input_declarations = f"float[2,{lhs_dim}] x, float[{rhs_dim},4] z"
    model = build_model(
        f'g ({input_declarations}) => (y) {{ y = Einsum<equation="{equation}">(x, z) }}'
    )
    assert_same_results(
        model,
        *({"x": make_random_array(2, n), "z": make_random_array(m, 4)} for n, m in size_pairs),
    )
    assert "Einsum" not in get_ir_op_types("expand-operators", model)


def test_einsum_does_not_expand_equal_sizes():
    model = build_model('g (float[2,N] x) => (y) { y = Einsum<equation="ij,kj->ik">(x, x) }')
    assert get_ir_op_types("expand-operators", model) == "Transpose MatMul"


def test_expand_broadcasts_either_dynamic_size():
    model = build_model("g (float[N] x, float[M] z) => (y) { s = Shape(z) y = Expand(x, s) }")
    size_pairs = [(1, 3), (3, 1), (0, 1), (1, 0), (2, 2)]
    assert_same_results(
        model, *({"x": make_random_array(n), "z": make_random_array(m)} for n, m in size_pairs)
    )


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize(
    "pool_prefix", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1,"]
)
@pytest.mark.parametrize(("kernel_size", "stride", "pad"), [(3, 3, 0), (5, 3, 1), (2, 3, 0)])
def test_pool_with_window_larger_than_input_preserves_results(
    opset, pool_prefix, kernel_size, stride, pad
):
    window_attributes = f"kernel_shape=[{kernel_size}], strides=[{stride}], pads=[{pad},0]"
    body = f"y = {pool_prefix}{window_attributes}>(x) s = Shape(y)"
    feed_sets = [{"x": make_random_array(1, 2, size)} for size in range(1, 9)]
    assert_same_results(
        build_model(f"g (float[1,2,N] x) => (y, s) {{ {body} }}", opset), *feed_sets
    )
    assert_same_results(
        build_model(f"g (float[1,2,2] x) => (y, s) {{ {body} }}", opset), feed_sets[1]
    )


def test_opset_13_average_pool_is_not_rescaled_if_window_fits():
    body = "y = AveragePool<count_include_pad=1, kernel_shape=[2], strides=[2]>(x)"
    model = build_model(f"g (float[1,2,N] x) => (y) {{ {body} }}", opset=13)
    assert get_ir_op_types("fix-input-shapes{shapes=x=1x2x4},simplify", model) == "AveragePool"


@pytest.mark.parametrize("input_dims", ["1,2,4,4", "1,2,4,W"])
def test_conv_transpose_supports_output_smaller_than_input(input_dims):
    model = build_model(
        f"""g (float[{input_dims}] x) => (float[?,?,?,?] y) <float[2,3,3,3] w> {{
            c = ConvTranspose<output_shape=[2,3]>(x, w) y = Relu(c) }}""",
        signed=["w"],
    )
    x = make_random_array(1, 2, 4, 4)
    [actual] = run_model(compile_to_onnx(model, "layout-nhwc{keep=x}"), {"x": x})
    [expected] = run_model(model, {"x": x})
    np.testing.assert_allclose(actual, expected.transpose(0, 2, 3, 1), atol=1e-6, strict=True)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("attributes", ["axes=[1]", "axes=[0], keepdims=0", "keepdims=0"])
def test_integer_reduce_log_sum_exp_is_exact(dtype, attributes):
    model_text = f"g ({dtype}[32,9] x) => (y) {{ y = ReduceLogSumExp<{attributes}>(x) }}"
    model = build_model(model_text, opset=13)
    x = np.random.default_rng(0).integers(-3, 3, (32, 9)).astype(dtype)
    assert_same_results(model, {"x": x}, {"x": x * 1000}, {"x": x - 4}, rtol=0, atol=0)


@pytest.mark.parametrize(
    "activation",
    [
        *("Elu<alpha=0.5>", "Selu", "LeakyRelu<alpha=0.25>", "ThresholdedRelu<alpha=0.5>"),
        *("Softplus", "Softsign", "HardSigmoid", "HardSwish", "Mish"),
    ],
)
def test_float64_activation_preserves_results(activation):
    model = build_model(f"g (double[41] x) => (y) {{ y = {activation}(x) }}", opset=18)
    assert_same_results(model, {"x": np.linspace(-10, 10, 41)}, rtol=1e-7, atol=1e-7)


def test_float64_softplus_keeps_relative_precision():
    x = np.array([-700, -40, -20, 0, 800], np.float64)
    model = build_model("g (double[5] x) => (y) { y = Softplus(x) }", opset=18)
    [actual] = run_model(compile_to_onnx(model, "optimize-onnx"), {"x": x})
    np.testing.assert_allclose(actual, np.logaddexp(x, 0), rtol=1e-14)


def make_loop_model(state_type, output_declaration):
    return parse_model(f"""g (float[2,3] x, int64 n) => ({output_declaration})
        <bool condition = {{1}}> {{
        last, z = Loop(n, condition, x) <body = b (int64 i, bool c, {state_type} s)
            => (bool d, {state_type} t, {state_type} u) {{ d = Identity(c) t = Neg(s) u = Abs(s) }}>
        y = Shape(z) }}""")


@pytest.mark.parametrize("output_declaration", ["int64[?] y", "float[?,?,?] z"])
@pytest.mark.parametrize("state_type", ["float[]", "float[2,3]"])
def test_scan_output_is_preserved_after_zero_iterations(state_type, output_declaration):
    feed_sets = [
        {"x": make_random_array(2, 3), "n": np.array(trip_count)} for trip_count in (0, 1, 3)
    ]
    assert_same_results(make_loop_model(state_type, output_declaration), *feed_sets)


def test_scan_output_keeps_its_rank_if_the_loop_iterates():
    model = make_loop_model("float[]", "int64[?] y")
    assert "Shape" not in get_op_types(compile_to_onnx(model, "bind{inputs=n=2},simplify"))


def make_shadowing_if_model(else_node):
    return parse_model(f"""g (float[1] x, bool c) => (float[1] y) <float[1] w = {{1}}> {{
        a = Add(x, w)
        y = If(c) <then_branch = t () => (float[1] p) <float[1] w = {{10}}> {{ p = Add(a, w) }},
                   else_branch = e () => (float[1] q) {{ q = {else_node} }}> }}""")


def test_shadowed_name_read_by_other_branch_is_rejected():
    with pytest.raises(UnsupportedError, match="initializer 'w' of one branch shadows"):
        opt_tool.load(make_shadowing_if_model("Sub(a, w)"))


def test_shadowed_name_that_no_branch_reads_is_accepted():
    assert_same_results(
        make_shadowing_if_model("Neg(a)"), {"x": make_random_array(1), "c": np.array(True)}
    )


def make_float16_model(body, **constants):
    """Build a float16 model with the nodes in `body`.

    `constants` are added from NumPy, because ONNX text represents a float16 by its bit pattern.
    """
    model = build_model(f"""g (float16[1,1,4] x) => (y)
        <float16[1,1,1] w, float16[1,1,1] w2, float16[4,2] matrix, float16[2,1,1] filters,
         float16[2] mean, float16[2] variance> {{ {body} }}""")
    for name, values in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(np.array(values, np.float16), name))
    return model


CONV_SHIFT_DIVIDE_NODES = "c = Conv(x, w) d = Sub(c, shift) y = Div(d, divisor)"


@pytest.mark.parametrize(
    ("body", "constants", "expected_op_types"),
    [
        (CONV_SHIFT_DIVIDE_NODES, {"shift": 1000, "divisor": 7}, "Conv Sub Div"),
        (CONV_SHIFT_DIVIDE_NODES, {"shift": 1000, "divisor": 999}, "Conv Sub Div"),
        ("c = Conv(x, w, b) y = Div(c, divisor)", {"b": [-1000], "divisor": 7}, "Conv Div"),
        (
            "c = MatMul(x, matrix) d = Sub(c, shift) y = Div(d, divisor)",
            {"shift": 1000, "divisor": 7},
            "MatMul Sub Div",
        ),
        ("c = Conv(x, w, b) y = Conv(c, w2)", {"b": [-1000]}, "Conv Conv"),
        (
            "d = Sub(x, shift) e = Div(d, divisor) y = Conv(e, w)",
            {"shift": 1000, "divisor": 999},
            "Sub Div Conv",
        ),
        (CONV_SHIFT_DIVIDE_NODES, {"shift": 1, "divisor": 7}, "Conv"),
        (
            "c = Conv(x, filters) y = BatchNormalization(c, scale, b, mean, variance)",
            {"scale": [0, 1], "b": [1, 1]},
            "Conv",
        ),
    ],
)
def test_float16_fold_requires_no_cancellation(body, constants, expected_op_types):
    assert (
        get_ir_op_types("fuse-linear", make_float16_model(body, **constants)) == expected_op_types
    )


def test_float16_shift_is_not_rounded_into_bias():
    model = make_float16_model("c = Conv(x, w, b) y = Sub(c, shift)", b=[0.3], shift=1000)
    compiled_model = compile_to_onnx(model, PIPELINES[0])
    assert get_op_types(compiled_model) == ["Conv", "Sub"]


@pytest.mark.parametrize(
    ("input_names", "ir_version", "expected_messages"),
    [
        ("a", 10, ["input 'a' has an initializer, so it becomes a constant"]),
        ("abcd", 4, ["4 inputs have initializers, so they become constants: 'a', 'b', 'c', ..."]),
        ("abcd", 3, []),
    ],
)
def test_inputs_with_initializers_emit_one_note(input_names, ir_version, expected_messages):
    input_declarations = ", ".join(f"float[1] {name} = {{1}}" for name in input_names)
    model = parse_model(
        f"""g (float[1] x, {input_declarations}) => (float[1] y)
        {{ y = Sum(x, {",".join(input_names)}) }}"""
    )
    model.ir_version = ir_version
    assert [note.message for note in opt_tool.load(model).diagnostics] == expected_messages


def test_bound_value_that_overflows_is_rejected():
    model = build_model("g (float16[2] x, float16 gain) => (y) { y = Mul(x, gain) }")
    assert get_op_types(compile_to_onnx(model, "bind{inputs=gain=60000}")) == ["Mul"]
    with pytest.raises(InputError, match="'gain' has a value outside the range of float16"):
        compile_to_onnx(model, "bind{inputs=gain=70000}")
