"""DimEqualityAnalysis proves the equalities that ops imply, and no false equality."""

import numpy as np
import pytest

import opt_tool
from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.slots import ALL_SLOTS, C, H, N, W
from opt_tool.dialects.core.dims import SymbolicDim
from opt_tool.dialects.core.tensors import get_shape
from opt_tool.transforms.analysis import dim_equality
from opt_tool.transforms.analysis.dim_equality import DimEqualityAnalysis
from support.random_graphs import make_random_graph
from support.round_trips import build_model, run_model

INITIALIZERS = """float[4,4,3,3] w, int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2},
    int64[1] end = {9223372036854775807}, int64[1] minus_one = {-1},
    int64[8] pads = {0,0,1,0,0,0,2,0}, int64[4] repeats = {1,1,3,1}, float[4] scales = {1,1,2,2}"""


def lower_function(input_declarations, body, output_names="y"):
    model = build_model(
        f"g ({input_declarations}) => ({output_names}) <{INITIALIZERS}> {{ {body} }}"
    )
    compiled_model = opt_tool.compile(opt_tool.load(model), "layout-nhwc")
    return signature.get_main_function(compiled_model.module)


def infer_port_shapes(input_declarations, body, output_names="y", **options):
    """Return the symbolic shape of each input and output, in ONNX order."""
    function = lower_function(input_declarations, body, output_names)
    analysis = DimEqualityAnalysis(function, **options)
    ports = (*signature.get_inputs(function), *signature.get_outputs(function))
    return [tuple(analysis.get_shape(port.value)[slot] for slot in port.slots) for port in ports]


# fmt: off
SHAPE_CASES = [
    ("a = Relu(x) y = Add(a, x)", lambda n, h, w: (n, 4, h, w)),
    ("y = Transpose<perm=[3,1,0,2]>(x)", lambda n, h, w: (w, 4, n, h)),
    ("y = Flatten<axis=2>(x)", lambda n, h, w: (n * 4, h * w)),
    ("y = Flatten<axis=0>(x)", lambda n, h, w: (1, n * 4 * h * w)),
    ("a = Relu(x) y = Concat<axis=2>(x, a)", lambda n, h, w: (n, 4, h * 2, w)),
    ("y = Pad(x, pads)", lambda n, h, w: (n, 4, h + 3, w)),
    ("y = Tile(x, repeats)", lambda n, h, w: (n, 4, h * 3, w)),
    ("y = Slice(x, zero, end, two, two)", lambda n, h, w: (n, 4, (h + 1) // 2, w)),
    ("a = Pad(x, pads) y = Slice(a, one, minus_one, two)", lambda n, h, w: (n, 4, h + 1, w)),
    ("y = Conv<pads=[1,1,1,1]>(x, w)", lambda n, h, w: (n, 4, h, w)),
    ("y = Conv<strides=[2,1]>(x, w)", lambda n, h, w: (n, 4, (h - 1) // 2, w - 2)),
    ("y = ConvTranspose<strides=[2,1]>(x, w)", lambda n, h, w: (n, 4, h * 2 + 1, w + 2)),
    ("y = MaxPool<kernel_shape=[2,1], strides=[2,1]>(x)", lambda n, h, w: (n, 4, h // 2, w)),
    ("y = Resize(x, , scales)", lambda n, h, w: (n, 4, h * 2, w * 2)),
    ("y = DepthToSpace<blocksize=2>(x)", lambda n, h, w: (n, 1, h * 2, w * 2)),
    ("t = Transpose<perm=[0,1,3,2]>(x) y = MatMul(x, t)", lambda n, h, w: (n, 4, h, h)),
    ("a = ReduceMax(x, two) s = Shape(x) y = Expand(a, s)", lambda n, h, w: (n, 4, h, w)),
    ("a = Softmax<axis=2>(x) y = Trilu(a)", lambda n, h, w: (n, 4, h, w)),
]
# fmt: on


@pytest.mark.parametrize(
    ("body", "get_expected_shape"), SHAPE_CASES, ids=[case[0] for case in SHAPE_CASES]
)
def test_output_shape_is_expression_of_input_dims(body, get_expected_shape):
    (n, _, h, w), output_shape = infer_port_shapes("float[N,4,H,W] x", body)
    assert len({n, h, w}) == 3
    assert output_shape == get_expected_shape(n, h, w)


def test_broadcast_of_two_symbols_is_a_third_symbol():
    body = "y = Add(a, b) z = Mul(b, y)"
    a_shape, b_shape, y_shape, z_shape = infer_port_shapes("float[N] a, float[M] b", body, "y, z")
    assert y_shape == z_shape
    assert len({a_shape, b_shape, y_shape}) == 3


@pytest.mark.parametrize("trust_dim_names", [False, True])
def test_dim_names_imply_equality_only_if_trusted(trust_dim_names):
    input_declarations, body = "float[N] a, float[N] b", "y = Add(a, b)"
    a_shape, b_shape, y_shape = infer_port_shapes(
        input_declarations, body, trust_dim_names=trust_dim_names
    )
    assert (a_shape == b_shape == y_shape) == trust_dim_names


def test_concat_and_matmul_imply_equal_operand_dims():
    input_declarations = "float[N,K] a, float[M,L] b, float[P,Q] c"
    a_shape, b_shape, c_shape, _, z_shape = infer_port_shapes(
        input_declarations, "y = Concat<axis=1>(a, b) z = MatMul(a, c)", "y, z"
    )
    assert (a_shape[0], a_shape[1]) == (b_shape[0], c_shape[0])
    assert a_shape[1] != b_shape[1]
    assert z_shape == (a_shape[0], c_shape[1])


def test_if_keeps_common_dims_and_implies_no_equality_outside_branches():
    body = """y = If(flag) <
        then_branch = t () => (p) { p = Concat<axis=1>(a, b) },
        else_branch = e () => (q) { q = Relu(a) }>"""
    a_shape, b_shape, _, y_shape = infer_port_shapes("float[N,K] a, float[M,L] b, bool flag", body)
    assert y_shape[0] == a_shape[0] != b_shape[0]
    assert y_shape[1] not in (a_shape[1], a_shape[1] + b_shape[1])


@pytest.mark.parametrize(
    ("update_node", "expected_dim_equalities"),
    [("Add(state, x)", [True, True]), ("Concat<axis=1>(state, x)", [True, False])],
)
def test_loop_keeps_only_invariant_dims(update_node, expected_dim_equalities):
    body = f"""y = Loop(trip_count, "", x)
        <body = b (int64 i, bool c, float[A,B] state) => (d, next) {{
        d = Identity(c)
        next = {update_node}
    }}>"""
    x_shape, _, y_shape = infer_port_shapes("float[N,K] x, int64 trip_count", body)
    assert [x_dim == y_dim for x_dim, y_dim in zip(x_shape, y_shape)] == expected_dim_equalities


def test_scan_keeps_state_dims():
    body = """y = Scan(x, rows) <num_scan_inputs = 1,
        body = b (float[A] state, float[B] row) => (next) { next = Relu(state) }>"""
    x_shape, _, y_shape = infer_port_shapes("float[N] x, float[T,M] rows", body)
    assert y_shape == x_shape


SCALAR_FUNCTION_TEXT = """
!scalar = tensor<1x1x1x1x1x1x1x1xi64>
!image = tensor<1x1x1x1x1x?x?x4xf32>
func.func @f(%x: !image, %opaque: !scalar) -> (!scalar, !scalar) {
  %two = barracuda.constant dense<2> : tensor<1x1x1x1x1x1x1x1xi64>
  %h = barracuda.size %x axis=H : !scalar
  %w = barracuda.size %x axis=W : !scalar
  %difference = barracuda.sub %h, %w : !scalar
  %truncated = barracuda.div %difference, %two : !scalar
  %remainder = barracuda.mod %difference, %two : !scalar
  %even = barracuda.sub %difference, %remainder : !scalar
  %floored = barracuda.div %even, %two : !scalar
  %concatenated = barracuda.concat %x, %x axis=H : !image
  %activated = barracuda.relu %concatenated : !image
  return %floored, %truncated : !scalar, !scalar
}"""


def parse_scalar_function():
    function = signature.get_main_function(opt_tool.parse(SCALAR_FUNCTION_TEXT).module)
    values = [*function.args, *(result for op in function.walk() for result in op.results)]
    return DimEqualityAnalysis(function), {value.name_hint: value for value in values}


def test_scalar_expression_distinguishes_floor_from_truncation():
    analysis, value_by_name = parse_scalar_function()
    shape = analysis.get_shape(value_by_name["x"])
    assert analysis.get_scalar(value_by_name["floored"]) == (shape[H] - shape[W]) // 2
    assert analysis.get_scalar(value_by_name["truncated"]) != (shape[H] - shape[W]) // 2
    assert analysis.get_scalar(value_by_name["opaque"]) not in shape


def test_find_source_returns_earliest_dominating_tensor():
    analysis, value_by_name = parse_scalar_function()
    shape, last_op = (
        analysis.get_shape(value_by_name["activated"]),
        value_by_name["activated"].owner,
    )
    assert shape[W] == analysis.get_shape(value_by_name["x"])[W]
    assert shape[H] != analysis.get_shape(value_by_name["x"])[H]
    assert analysis.find_source(shape[W], last_op) == (value_by_name["x"], W)
    assert analysis.find_source(shape[H], last_op) == (value_by_name["concatenated"], H)
    assert analysis.find_source(shape[H], value_by_name["concatenated"].owner) is None


def test_static_queries_do_not_traverse_function(monkeypatch):
    function = lower_function("float[3,3] x", "y = Relu(x)")
    monkeypatch.delattr(dim_equality, "_DimPropagation")
    shape = DimEqualityAnalysis(function).get_shape(function.args[0])
    assert shape[N] == shape[C] == 3


def evaluate_dim(dim, size_by_symbol):
    """Return the size of `dim`. Raise KeyError if one of its symbols is not in `size_by_symbol`."""
    if isinstance(dim, int):
        return dim
    dim_size = dim.coefficient
    for atom in dim.atoms:
        if atom.kind == "symbol":
            dim_size *= size_by_symbol[SymbolicDim(1, (atom,))]
        else:
            operands = [evaluate_dim(argument, size_by_symbol) for argument in atom.arguments]
            evaluator_by_atom_kind = {
                "sum": sum,
                "min": min,
                "max": max,
                "floordiv": lambda args: args[0] // args[1],
            }
            dim_size *= evaluator_by_atom_kind[atom.kind](operands)
    return dim_size


def assert_dims_match_run_time_sizes(seed):
    """Assert that the inferred dims of the random graph for `seed` match its run-time sizes.

    Return the count of compared symbolic dims.
    """
    model, feeds = make_random_graph(seed, is_dynamic=True)
    compiled_model = opt_tool.compile(opt_tool.load(model), "layout-nhwc{io=keep}")
    function = signature.get_main_function(compiled_model.module)
    layers = [op for op in function.body.block.ops if isinstance(op, Layer)]
    tensor_values = [*function.args, *(layer.result for layer in layers)]
    dynamic_values = [
        value
        for value in tensor_values
        if len(get_shape(value) or ()) == 8 and None in get_shape(value)
    ]
    analysis = DimEqualityAnalysis(function)
    inferred_shapes = [analysis.get_shape(value) for value in dynamic_values]

    output_ports = [
        signature.Port(f"out{i}", value, slots=ALL_SLOTS) for i, value in enumerate(dynamic_values)
    ]
    signature.set_signature(function, signature.get_inputs(function), output_ports)
    output_arrays = run_model(opt_tool.to_onnx(compiled_model), feeds)
    size_by_symbol, checked_count = {}, 0
    for inferred_shape, array in zip(inferred_shapes, output_arrays, strict=True):
        for dim, size in zip(inferred_shape, np.shape(array), strict=True):
            try:
                assert evaluate_dim(dim, size_by_symbol) == size
                checked_count += isinstance(dim, SymbolicDim)
            except KeyError:  # the first occurrence of a symbol defines its size
                assert size_by_symbol.setdefault(dim, size) == size
    return checked_count


@pytest.mark.parametrize("first_seed", range(0, 40, 10))
def test_inferred_dims_match_run_time_shapes(first_seed):
    assert sum(map(assert_dims_match_run_time_sizes, range(first_seed, first_seed + 10))) > 100
