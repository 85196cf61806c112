"""The GPU profile selects forms that the accelerator supports, which are correct on the CPU."""

import pytest

import opt_tool
from opt_tool.dialects.core.diagnostics import UsageError
from support.litert_files import get_operator_names, read_operators
from support.round_trips import build_model

RANK_6_TRANSPOSE = """g (float[2,6,8,5] x) => (y)
    <int64[6] split_shape = {2,2,3,2,4,5}, int64[3] merged_shape = {8,12,5}>
    { a = Reshape(x, split_shape) b = Transpose<perm=[0,4,3,2,1,5]>(a)
      y = Reshape(b, merged_shape) }"""


def compile_graph_text(graph_text, profile="gpu"):
    return opt_tool.compile(
        opt_tool.load(build_model(graph_text)), [], profile=profile, format="tflite"
    )


@pytest.mark.parametrize(("profile", "is_within_limit"), [("gpu", True), ("cpu", False)])
def test_profile_limits_transpose_rank(tmp_path, profile, is_within_limit):
    model = compile_graph_text(RANK_6_TRANSPOSE, profile)
    opt_tool.check(model, format="tflite")
    opt_tool.save(model, path := tmp_path / "model.tflite")
    max_rank = max(len(tensor.shape) for op in read_operators(path) for tensor in op.inputs)
    assert (max_rank <= 4) == is_within_limit


def test_profile_is_recorded_in_ir():
    reparsed_model = opt_tool.parse(opt_tool.to_text(compile_graph_text(RANK_6_TRANSPOSE)))
    assert 'name = "gpu"' in opt_tool.to_text(reparsed_model)
    assert "target.profile" not in opt_tool.to_text(
        opt_tool.compile(reparsed_model, [], profile="cpu")
    )


def test_unknown_profile_is_rejected():
    with pytest.raises(UsageError, match="profile must be 'cpu' or 'gpu', not 'npu'"):
        compile_graph_text(RANK_6_TRANSPOSE, "npu")


BROADCAST_MATMUL = "g (float[2,1,3,4] a, float[1,5,4,6] b) => (y) { y = MatMul(a, b) }"


@pytest.mark.parametrize(
    ("graph_text", "profile", "tile_count"),
    [
        (BROADCAST_MATMUL, "gpu", 2),
        (BROADCAST_MATMUL, "cpu", 0),
        (BROADCAST_MATMUL.replace("[2,", "[n,"), "gpu", 0),
    ],
)
def test_static_float_broadcast_becomes_tile(tmp_path, graph_text, profile, tile_count):
    model = compile_graph_text(graph_text, profile)
    opt_tool.check(model, format="tflite")
    opt_tool.save(model, path := tmp_path / "model.tflite")
    assert get_operator_names(path).count("TILE") == tile_count


def test_report_and_remarks_name_undelegated_operators():
    graph_text = """g (float[1,2,3,n] x) => (y)
        <int64[1] start = {-1}, int64[1] end = {-99}, int64[1] axis = {3}, int64[1] step = {-2}>
        { a = Sin(x) [reverse] b = Slice(a, start, end, axis, step) c = Cos(b) y = Tanh(c) }"""
    model = compile_graph_text(graph_text)
    gpu_report = opt_tool.report(model)["gpu"]
    assert (gpu_report["operators"], gpu_report["delegated"]) == (4, 2)
    assert [
        (cpu_operator["operator"], cpu_operator["reason"])
        for cpu_operator in gpu_report["not_delegated"]
    ] == [
        ("SIN", "it is outside the largest supported partition"),
        ("STRIDED_SLICE", "it has a negative stride"),
    ]
    assert gpu_report["not_delegated"][1]["node"] == "reverse"
    assert "STRIDED_SLICE is not delegated" in str(opt_tool.remarks(model)[-1])
    assert "gpu" not in opt_tool.report(compile_graph_text(graph_text, "cpu"))


def test_html_report_lists_undelegated_operators():
    graph_text = "g (float[2,3] x) => (y) <int64[1] k = {2}> { [select] y, i = TopK(x, k) }"
    html = opt_tool.report_html(compile_graph_text(graph_text))
    gpu_section = html.split('<section id="gpu">')[1].split("</section>")[0]
    assert "TOPK_V2" in gpu_section and "select" in gpu_section
    assert 'id="gpu"' not in opt_tool.report_html(compile_graph_text(graph_text, "cpu"))


def test_data_dependent_size_warns_with_all_tensors_to_cut(tmp_path):
    graph_text = """g (float[6] x) => (y)
        { a = Sin(x) b = Cos(x) indices = NonZero(a) y = Gather(b, indices) }"""
    path = tmp_path / "model.tflite"
    (warning,) = opt_tool.save(compile_graph_text(graph_text), path)
    assert 'cut{outputs="a","b"}' in warning.message
    assert not opt_tool.save(compile_graph_text(graph_text, "cpu"), path)


@pytest.mark.parametrize(("batch_size", "delegated_count"), [("n", 0), ("2", 1)])
def test_dynamic_tensor_is_predicted_to_prevent_delegation(tmp_path, batch_size, delegated_count):
    model = compile_graph_text(
        f"g (float[{batch_size},3,4,4] x) => (y) <float[3,3,2,2] w> {{ y = ConvTranspose(x, w) }}"
    )
    assert opt_tool.report(model)["gpu"]["delegated"] == delegated_count
    warnings = opt_tool.save(model, tmp_path / "model.tflite")
    assert ["--dim" in warning.message for warning in warnings] == [True] * (1 - delegated_count)


def test_int64_input_is_reported_with_suggestion(tmp_path):
    graph_text = "g (int64[1,5] ids) => (y) <float[9,4] w> { y = Gather(w, ids) }"
    model = compile_graph_text(graph_text)
    (note,) = opt_tool.save(model, tmp_path / "model.tflite")
    assert "'ids'" in note.message and "int32 inputs" in note.message
    (cpu_operator,) = opt_tool.report(model)["gpu"]["not_delegated"]
    assert cpu_operator["operator"] == "CAST" and "int32 inputs" in cpu_operator["reason"]


def test_cast_of_int64_input_does_not_split_delegated_operators():
    graph_text = """g (float[4] x, int64[4] mask) => (y)
        { a = Sin(x) b = Cos(a) c = Cast<to=1>(mask) y = Mul(b, c) }"""
    gpu_report = opt_tool.report(compile_graph_text(graph_text))["gpu"]
    assert (gpu_report["operators"], gpu_report["delegated"]) == (4, 3)


def test_size_from_input_dimension_is_not_reported_as_data_dependent(tmp_path):
    graph_text = """g (float[n,4] x) => (y) <float[9,4] w, int64[1] start = {0}>
        { end = Shape<end=1>(x) rows = Slice(w, start, end) y = Add(x, rows) }"""
    (warning,) = opt_tool.save(compile_graph_text(graph_text), tmp_path / "model.tflite")
    assert "--dim" in warning.message and "cut" not in warning.message
