"""The fields of written .nn files, compared with the values that Barracuda's format defines."""

import numpy as np
import pytest
from onnx import numpy_helper

import opt_tool
from support.nn_codes import Activation, LayerType
from support.round_trips import build_model

IMAGE_INPUT = "float[1,2,8,9] x"
INT32_MAX = 2**31 - 1


def get_initializers(proto):
    return [numpy_helper.to_array(tensor) for tensor in proto.graph.initializer]


def test_small_file_has_expected_bytes(compile_to_nn, tmp_path):
    compile_to_nn("g (float[2,3] x) => (y) { y = Tanh(x) }")

    def pack_ints(*values):
        return np.array(values, "<i4").tobytes()

    def pack_strings(*strings):
        return b"".join(pack_ints(len(string)) + string for string in strings)

    chunks_before_weights = [
        pack_ints(20, 0),
        pack_ints(1) + pack_strings(b"x") + pack_ints(8, 1, 1, 2, 1, 1, 1, 1, 3),
        pack_ints(1) + pack_strings(b"y"),
        pack_ints(0),
        pack_ints(1)
        + pack_strings(b"y")
        + pack_ints(LayerType.ACTIVATION, Activation.TANH, 0, 0, 0, 0, 0, -1, 0x3F800000, 0, 0),
        pack_ints(1) + pack_strings(b"x") + pack_ints(0, 0),
    ]
    chunks_after_weights = [
        pack_strings(b"ONNX", b"", b"opt-tool"),
        pack_ints(0, 2) + pack_strings(b"slots:x", b"NC", b"slots:y", b"NC"),
    ]
    assert (tmp_path / "m.nn").read_bytes() == b"".join(
        [*chunks_before_weights, bytes(8), *chunks_after_weights]
    )


def test_conv_has_width_first_parameters_and_transposed_kernel(compile_to_nn):
    proto = build_model(
        """g (float[1,2,8,9] x) => (y) <float[5,2,3,4] w> {
            c = Conv<strides=[1,2], pads=[1,2,3,4]>(x, w)
            y = Relu(c)
        }"""
    )
    model = compile_to_nn(proto)
    (conv_layer,) = model.layers
    kernel, bias = conv_layer.datasets
    assert model.inputs == {"x": [1, 1, 1, 1, 1, 8, 9, 2]}
    assert model.metadata == {"slots:x": "NCHW", "slots:y": "NCHW"}
    assert (conv_layer.name, conv_layer.type, conv_layer.activation, conv_layer.inputs) == (
        "y",
        LayerType.CONV_2D,
        Activation.RELU,
        ["x"],
    )
    assert (conv_layer.stride, conv_layer.pad) == ([2, 1], [2, 1, 4, 3])
    assert (kernel.shape, kernel.offset, kernel.item_size) == ([1, 1, 3, 1, 1, 4, 2, 5], 0, 4)
    assert (bias.shape, bias.offset, bias.array.any()) == ([1] * 7 + [5], 120, False)
    (weights,) = get_initializers(proto)
    np.testing.assert_array_equal(kernel.array.squeeze(), weights.transpose(2, 3, 1, 0))


@pytest.mark.parametrize(
    ("input_width", "stride", "expected_pads"),
    [
        (2, 1, [[1, 0, 1, 0]]),
        (3, 2, [[1, 0, 1, 0]]),
        (1, 1, [[1, 0, 0, 1, 0, 0], [0, 0, 0, 0]]),
        (2, 2, [[1, 0, 0, 1, 0, 0], [0, 0, 0, 0]]),
        ("n", 1, [[1, 0, 0, 1, 0, 0], [0, 0, 0, 0]]),
    ],
)
def test_pad_is_split_if_a_kernel_column_can_cover_only_padding(
    compile_to_nn, input_width, stride, expected_pads
):
    model = compile_to_nn(
        f"""g (float[1,2,{input_width}] x) => (y) <float[4,2,3] w> {{
            y = Conv<strides=[{stride}], pads=[1,1]>(x, w)
        }}"""
    )
    assert [layer.pad for layer in model.layers] == expected_pads


def test_conv_transpose_keeps_unequal_strides_only_for_a_single_row(compile_to_nn):
    single_row_model = compile_to_nn(
        "g (float[1,2,5] x) => (y) <float[2,3,4] w> { y = ConvTranspose<strides=[3]>(x, w) }"
    )
    assert (single_row_model.types, single_row_model.layers[0].stride) == (
        [LayerType.CONV_2D_TRANS],
        [3, 1],
    )
    decomposed_model = compile_to_nn(
        """g (float[1,2,1,5] x) => (y) <float[2,3,3,2] w> {
            y = ConvTranspose<strides=[3,1], pads=[1,0,1,0]>(x, w)
        }"""
    )
    assert (
        LayerType.CONV_2D in decomposed_model.types
        and LayerType.CONV_2D_TRANS not in decomposed_model.types
    )


def test_conv_with_computed_weights_becomes_matmul(compile_to_nn):
    model = compile_to_nn(f"g ({IMAGE_INPUT}, float[3,2,1,2] k) => (y) {{ y = Conv(x, k) }}")
    assert [
        layer_type
        for layer_type in model.types
        if layer_type not in (LayerType.RESHAPE, LayerType.TRANSPOSE)
    ] == [
        LayerType.STRIDED_SLICE,
        LayerType.STRIDED_SLICE,
        LayerType.CONCAT,
        LayerType.MAT_MUL,
    ]


def test_images_are_nhwc_and_other_tensors_keep_their_axis_order(compile_to_nn):
    model = compile_to_nn(
        """g (float[1,2,8,9] x, float[2,8,9,3] keras, float[2,5,7] tokens, float[2,6] row)
            => (y, z, a, b) <float[4,2,1,1] w1, float[4,3,1,1] w2> {
            y = Conv(x, w1)
            t = Transpose<perm=[0,3,1,2]>(keras)
            z = Conv(t, w2)
            a = Exp(tokens)
            b = Exp(row)
        }"""
    )
    assert model.inputs == {
        "x": [1, 1, 1, 1, 1, 8, 9, 2],
        "keras": [1, 1, 2, 1, 1, 8, 9, 3],
        "tokens": [1, 1, 2, 1, 1, 1, 5, 7],
        "row": [1, 1, 2, 1, 1, 1, 1, 6],
    }
    assert [model.metadata[f"slots:{name}"] for name in "yzab"] == ["NCHW", "NCHW", "NWC", "NC"]
    assert LayerType.TRANSPOSE not in model.types


def test_dense_weights_have_input_features_on_axis_n(compile_to_nn):
    proto = build_model(
        "g (float[2,3] x) => (y) <float[4,3] w, float[4] b> { y = Gemm<transB=1>(x, w, b) }"
    )
    (dense_layer,) = compile_to_nn(proto).layers
    weights, bias = get_initializers(proto)
    assert (dense_layer.type, dense_layer.datasets[0].shape) == (
        LayerType.DENSE,
        [1, 1, 3, 1, 1, 1, 1, 4],
    )
    np.testing.assert_array_equal(dense_layer.datasets[0].array.squeeze(), weights.T)
    np.testing.assert_array_equal(dense_layer.datasets[1].array.squeeze(), bias)


@pytest.mark.parametrize(
    ("node", "initializers", "expected_fields"),
    [
        ("Conv<group=2>(x, w)", "<float[2,1,3,3] w>", {"type": LayerType.DEPTHWISE_CONV_2D}),
        (
            "ConvTranspose<strides=[2,2], output_padding=[1,0], pads=[0,1,0,1]>(x, w)",
            "<float[2,3,3,3] w>",
            {"type": LayerType.CONV_2D_TRANS, "pool": [0, 1], "pad": [1, 0, 1, 0]},
        ),
        (
            "MaxPool<kernel_shape=[3,2], strides=[2,2], ceil_mode=1>(x)",
            "",
            {"type": LayerType.MAX_POOL_2D, "pool": [2, 3], "pad": [0, 0, 1, 1]},
        ),
        (
            "AveragePool<kernel_shape=[2,2], strides=[1,2]>(x)",
            "",
            {"type": LayerType.AVG_POOL_2D, "stride": [2, 1]},
        ),
        ("GlobalAveragePool(x)", "", {"type": LayerType.GLOBAL_AVG_POOL_2D}),
        (
            "Resize(x, , , sizes)",
            "<int64[4] sizes = {1,2,16,27}>",
            {"type": LayerType.UPSAMPLE_2D, "pool": [3, 2], "axis": -1},
        ),
        (
            'Resize<mode="linear">(x, , , sizes)',
            "<int64[4] sizes = {1,2,5,7}>",
            {"type": LayerType.RESAMPLE_2D, "pool": [7, 5], "axis": 1},
        ),
        (
            "InstanceNormalization<epsilon=0.5>(x, scale, bias)",
            "<float[2] scale, float[2] bias>",
            {"type": LayerType.NORMALIZATION, "beta": 0.5},
        ),
        (
            "LRN<size=3, alpha=0.5>(x)",
            "",
            {"type": LayerType.LRN, "pool": [3], "alpha": 0.5, "beta": 0.75},
        ),
        (
            "Pad(x, pads, fill)",
            "<int64[8] pads = {0,1,2,3,0,4,5,6}, float fill = {7}>",
            {"type": LayerType.BORDER_2D, "pad": [2, 1, 3, 5, 4, 6], "beta": 7},
        ),
        (
            "Clip(x, low, high)",
            "<float low = {-1}, float high = {2}>",
            {"type": LayerType.ACTIVATION, "activation": Activation.CLIP, "alpha": -1, "beta": 2},
        ),
        (
            "Clip(x, low)",
            "<float low = {-1}>",
            {"activation": Activation.CLIP, "alpha": -1, "beta": np.finfo(np.float32).max},
        ),
        (
            "Selu<alpha=2.0, gamma=3.0>(x)",
            "",
            {"activation": Activation.SELU, "alpha": 2, "beta": 3},
        ),
        (
            "HardSigmoid<alpha=2.0, beta=3.0>(x)",
            "",
            {"activation": Activation.HARD_SIGMOID, "alpha": 2, "beta": 3},
        ),
        (
            "Softmax<axis=2>(x)",
            "",
            {"type": LayerType.ACTIVATION, "activation": Activation.SOFTMAX, "axis": 6},
        ),
        (
            "ReduceSum(x, axes)",
            "<int64[2] axes = {0,3}>",
            {"type": LayerType.REDUCE_SUM, "axis": 7},
        ),
        ("ArgMin<axis=1>(x)", "", {"type": LayerType.ARG_MIN, "axis": 5}),
        (
            "Tile(x, repeats)",
            "<int64[4] repeats = {1,2,1,3}>",
            {"type": LayerType.TILE, "pool": [1, 1, 1, 1, 1, 2, 1, 3]},
        ),
        (
            "Slice(x, start, end, axis, step)",
            "<int64[1] start={-5}, int64[1] end={-1}, int64[1] axis={3}, int64[1] step={2}>",
            {"pad": [0] * 7 + [4], "pool": [INT32_MAX] * 7 + [8], "stride": [1] * 7 + [2]},
        ),
        (
            "RandomUniformLike<low=1.0, high=4.0>(x)",
            "",
            {"type": LayerType.RANDOM_UNIFORM, "alpha": 3, "beta": 1},
        ),
    ],
)
def test_layer_has_expected_fields(compile_to_nn, node, initializers, expected_fields):
    model = compile_to_nn(f"g ({IMAGE_INPUT}) => (y) {initializers} {{ y = {node} }}")
    (layer,) = [layer for layer in model.layers if layer.type != LayerType.TRANSPOSE]
    assert {name: getattr(layer, name) for name in expected_fields} == expected_fields


def test_batched_matmul_requires_only_reshapes(compile_to_nn):
    model = compile_to_nn("g (float[2,3,4,5] a, float[2,3,5,6] b) => (y) { y = MatMul(a, b) }")
    assert [(layer.type, layer.pool) for layer in model.layers] == [
        (LayerType.RESHAPE, [1, 1, 6, 1, 1, 4, 5, 1]),
        (LayerType.RESHAPE, [1, 1, 6, 1, 1, 5, 6, 1]),
        (LayerType.MAT_MUL, [4, 4]),
        (LayerType.RESHAPE, [1, 1, 2, 1, 1, 3, 4, 6]),
    ]


def test_dynamic_batch_size_stays_dynamic(compile_to_nn):
    model = compile_to_nn(
        "g (float[n,3,4] x) => (y) <float[12,5] w> { f = Flatten(x) y = MatMul(f, w) }"
    )
    assert model.inputs == {"x": [1, 1, -1, 1, 1, 1, 3, 4]}
    assert model.layers[0].pool == [1, 1, -1, 1, 1, 1, 1, 12]


def test_tensor_with_two_dynamic_dimensions_is_not_reshaped(compile_to_nn):
    model = compile_to_nn(
        """g (float[2,c,n] x) => (y) <float[6] scale, float[6] bias, float[6] mean, float[6] var> {
            b = BatchNormalization(x, scale, bias, mean, var)
            y = Sigmoid(b)
        }"""
    )
    assert LayerType.RESHAPE not in model.types


def test_matmul_integer_becomes_float_layer_with_integer_weights(compile_to_nn):
    model = compile_to_nn(
        """g (float[2,3] x) => (y) <int8[3,1] w = {1,-128,7}> {
            q, scale, zero_point = DynamicQuantizeLinear(x)
            y = MatMulInteger(q, w, zero_point)
        }"""
    )
    (conv_layer,) = [layer for layer in model.layers if layer.type == LayerType.CONV_2D]
    assert LayerType.SIGN not in model.types  # a truncation would add a Sign layer
    assert conv_layer.datasets[0].array.ravel().tolist() == [1, -128, 7]
    assert any("no integer kernels" in message for _, message in model.warnings)


def test_cast_truncates_integer_matmul_with_fused_activation(compile_to_nn):
    model = compile_to_nn(
        """g (float[2,2] x) => (y) <float[2,2] w = {1,2,3,4}> {
            f = Floor(x)
            m = MatMul(f, w)
            t = Tanh(m)
            y = Cast<to=6>(t)
        }"""
    )
    assert LayerType.SIGN in model.types


def test_if_runs_both_branches_and_selects_one(compile_to_nn):
    model = compile_to_nn(
        """g (bool c, float[2,3] x) => (y) {
            y = If<
                then_branch=t () => (a) { a = Exp(x) },
                else_branch=e () => (b) { b = Sin(x) }
            >(c)
        }"""
    )
    then_layer, else_layer, *_, where_layer = model.layers
    assert (then_layer.activation, else_layer.activation, where_layer.type) == (
        Activation.EXP,
        Activation.SIN,
        LayerType.WHERE,
    )
    assert where_layer.inputs[1:] == [then_layer.name, else_layer.name]
    assert "both branches run" in model.warnings[-1][1]


def test_if_branch_can_return_a_constant(compile_to_nn):
    load_layer, *_, where_layer = compile_to_nn(
        """g (bool c, float[2] x) => (y) <float[2] k = {1,2}> {
            y = If<
                then_branch=t () => (a) { a = Identity(k) },
                else_branch=e () => (b) { b = Identity(x) }
            >(c)
        }"""
    ).layers
    assert where_layer.inputs[1:] == [load_layer.name, "x"]
    assert load_layer.datasets[0].array.ravel().tolist() == [1, 2]


def test_max_pool_over_only_padding_returns_lowest_finite_value(compile_to_nn):
    model = compile_to_nn(
        "g (float[1,2,1] x) => (y) { y = MaxPool<kernel_shape=[2], dilations=[2], pads=[1,1]>(x) }"
    )
    assert model.layers[0].beta == np.finfo(np.float32).min


def test_integer_mod_is_decomposed_at_rank_5(compile_to_nn):
    model = compile_to_nn("g (int32[2,3,2,3,2] x) => (y) { y = Mod<fmod=1>(x, x) }")
    assert [layer_type for layer_type in model.types if layer_type != LayerType.RESHAPE][:6] == [
        LayerType.DIV,
        LayerType.SIGN,
        LayerType.ACTIVATION,
        LayerType.ACTIVATION,
        LayerType.MUL,
        LayerType.MUL,
    ]


def test_each_output_has_a_layer_of_the_same_name(compile_to_nn):
    model = compile_to_nn(
        """g (float[2] x) => (y, alias, copy, constant) <float[2] w> {
            y = Tanh(x)
            alias = Identity(y)
            copy = Identity(x)
            constant = Identity(w)
        }"""
    )
    load_layer, *output_layers = model.layers
    assert (
        model.outputs
        == [layer.name for layer in output_layers]
        == ["y", "alias", "copy", "constant"]
    )
    assert [layer.inputs for layer in output_layers] == [["x"], ["y"], ["x"], [load_layer.name]]
    assert load_layer.type == LayerType.LOAD and load_layer.name not in model.outputs


def make_gru_model_text(output_names):
    return f"""g (float[2,1,3] x, float[1,1,4] state) => ({output_names})
        <float[1,12,3] w, float[1,12,4] r> {{
        s, h = GRU<hidden_size=4>(x, w, r, , , state)
        y = Relu(s)
        z = Exp(h)
    }}"""


def test_recurrent_state_is_stored_as_memory_record(compile_to_nn):
    model = compile_to_nn(make_gru_model_text("y, h"))
    assert model.memories == [([1] * 7 + [4], "state", "h")]
    assert (list(model.inputs), model.outputs) == (["x"], ["y", "h"])


def test_output_computed_from_state_has_no_memory_record(compile_to_nn):
    model = compile_to_nn(make_gru_model_text("y, z"))
    assert (model.memories, list(model.inputs)) == ([], ["x", "state"])


@pytest.mark.parametrize(("output_name", "expected_dtype"), [("y", np.float16), ("z", np.float32)])
def test_weights_stay_float16_unless_a_constant_is_loaded(
    compile_to_nn, output_name, expected_dtype
):
    model = compile_to_nn(
        f"""g (float16[1,2,8,9] x) => ({output_name})
            <float16[3,2,3,3] w, float16[3] b, float16[7] k> {{
            y = Conv(x, w, b)
            z = Max(y, k)
        }}"""
    )
    assert model.dtype == expected_dtype


def test_non_ascii_names_are_kept_and_non_bmp_names_are_escaped(compile_to_nn):
    model = compile_to_nn(
        """g (float[2] "entrée") => ("出力") {
            "\U0001f600" = Exp("entrée")
            "出力" = Sin("\U0001f600")
        }"""
    )
    assert [(layer.inputs, layer.name) for layer in model.layers] == [
        (["entrée"], r"\U0001f600"),
        ([r"\U0001f600"], "出力"),
    ]


def test_non_max_suppression_transposes_operands_and_stores_limits(compile_to_nn):
    model = compile_to_nn(
        """g (float[1,5,4] boxes, float[1,2,5] scores) => (y)
            <int64[1] count = {3}, float iou = {0.5}, float threshold = {0.25}> {
            y = NonMaxSuppression(boxes, scores, count, iou, threshold)
        }"""
    )
    layer = model.layers[-1]
    assert model.types == [LayerType.TRANSPOSE, LayerType.TRANSPOSE, LayerType.NON_MAX_SUPPRESSION]
    assert (layer.pool, layer.alpha, layer.beta, layer.axis) == ([3], 0.5, 0.25, 0)
    assert "one row of -1" in model.warnings[-1][1]


def test_writing_does_not_modify_the_module(tmp_path):
    model = opt_tool.compile(
        opt_tool.load(build_model(f"g ({IMAGE_INPUT}) => (y) {{ y = Gelu(x) }}"))
    )
    original_text = opt_tool.to_text(model)
    opt_tool.save(model, tmp_path / "m.nn")
    assert opt_tool.to_text(model) == original_text
