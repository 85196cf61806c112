"""The legality error lists every violation, grouped by operator, with a bounded line count."""

import pytest

import opt_tool
from opt_tool.targets.check_failure import CheckFailure
from opt_tool.targets.violations import IllegalModelError, Violation
from support.commands import run_command
from support.round_trips import parse_model


@pytest.fixture(params=["tflite", "nn"])
def get_error_lines(request, tmp_path):
    def compile_invalid_model(model_text):
        source_path = tmp_path / "m.onnx"
        source_path.write_bytes(
            parse_model(model_text, 23, acme=1, **{"com.microsoft": 1}).SerializeToString()
        )
        command_result = run_command(source_path, "-o", tmp_path / f"m.{request.param}")
        header, *error_lines = command_result.stderr.splitlines()
        assert command_result.status == 1 and header.endswith("cannot run this model:")
        return [
            error_line.strip()
            for error_line in error_lines
            if not error_line.startswith(("  replace ", "  for "))
        ]

    return compile_invalid_model


def test_nodes_are_grouped_by_operator(get_error_lines):
    nodes = " ".join(f"t{index + 1} = acme.Warp(t{index})" for index in range(200))
    error_lines = get_error_lines(
        f"g (float[2] t0) => (float[2] y) {{ {nodes} y = acme.Fold(t200) }}"
    )
    assert [error_line.partition(":")[0] for error_line in error_lines] == [
        "node 't1', node 't2' and 198 more (acme.Warp)",
        "node 'y' (acme.Fold)",
    ]
    assert "--input-shape" not in "".join(error_lines)


def test_downstream_violations_are_omitted(get_error_lines):
    (error_line,) = get_error_lines(
        "g (float[2] x) => (y) { a = acme.Warp(x) b = Relu(a) y = Exp(b) }"
    )
    assert error_line.startswith("node 'a' (acme.Warp)")


def test_inputs_and_nodes_are_listed_together(get_error_lines):
    error_lines = get_error_lines(
        "g (complex64[2] a, complex64[3] b) => (float[2] y) { y = acme.Warp(a, b) }"
    )
    assert error_lines[0].startswith("input 'a', input 'b': ") and "(acme.Warp)" in error_lines[1]


def test_unsupported_attribute_is_named(get_error_lines):
    error_lines = get_error_lines("""g (float[1,3,4] x, float[4,12] w, float[1,1,3,4] q) => (y, z) {
        y = com.microsoft.Attention<num_heads=2, do_rotary=1>(x, w)
        z = Attention<scale=-1.0>(q, q, q)
    }""")
    assert "(com.microsoft.Attention): do_rotary=1 is not supported" in error_lines[0]
    assert "(Attention): scale is not positive" in error_lines[1]


def test_shape_hint_is_omitted_for_data_dependent_sizes(get_error_lines):
    def format_error(input_declarations, nodes):
        error_lines = get_error_lines(
            f"g ({input_declarations}) => (y) <int64[1] axis = {{0}}> {{ {nodes} }}"
        )
        return "".join(error_lines)

    attention_node = "y = Attention(q, q, q)"
    message = format_error("float[1,n,3,4] q", attention_node)
    assert "head count or dimension is dynamic" in message and "--dim or --input-shape" in message
    message = format_error(
        "float[n,4,3,4] x, int64[1] end",
        f"a = Slice(x, axis, end, axis) q = Transpose<perm=[1,0,2,3]>(a) {attention_node}",
    )
    assert "--input-shape" not in message
    assert "--input-shape" not in format_error("float[n] x", "y = acme.Warp(x)")


def test_shape_hint_is_shown_for_contrib_operator_with_dynamic_size(get_error_lines):
    (error_line,) = get_error_lines("""g (float[1,3,n] q) => (y) {
        y = com.microsoft.MultiHeadAttention<num_heads=2>(q, q, q)
    }""")
    assert (
        "head count or dimension is dynamic" in error_line
        and "--dim or --input-shape" in error_line
    )


def test_hints_are_independent_of_reason_text(get_error_lines):
    (error_line,) = get_error_lines("""g (float[1,n,4] q) => (y) {
        y = com.microsoft.MultiHeadAttention<num_heads=2, dynamic=1>(q, q, q)
    }""")
    assert "dynamic" in error_line and "--input-shape" not in error_line


def test_source_operator_is_named(tmp_path):
    model = opt_tool.load(parse_model("g (double[2] x) => (y) { y = Softplus(x) }"))
    with pytest.raises(opt_tool.UnsupportedError, match=r"'y' \(Softplus, compiled to barracuda"):
        opt_tool.save(model, tmp_path / "m.tflite")


def test_shared_hint_is_printed_once(tmp_path):
    model_text = "g (float[2] x) => (float[2] y) <float[2] a> { a = acme.Warp(x) y = acme.Fold(a) }"
    with pytest.raises(opt_tool.UnsupportedError, match=r"for acme.Warp, acme.Fold: cut") as error:
        opt_tool.save(opt_tool.load(parse_model(model_text, acme=1)), tmp_path / "m.nn")
    assert str(error.value).count("--pass cut") == 1


def test_message_line_count_is_bounded():
    violations = [
        Violation(f"input 'x{reason_length}'", CheckFailure("a" * reason_length))
        for reason_length in range(1, 100)
    ]
    error_lines = str(IllegalModelError("LiteRT", violations, "")).splitlines()
    assert len(error_lines) == 12 and error_lines[-1] == "  also unsupported: input or output (89)"


def test_missing_layer_warning_is_grouped_and_omitted_for_runtimes():
    model_text = "g (float[2] x) => (float[2] y) <float[2] a> { a = acme.Warp(x) y = acme.Warp(a) }"
    model = opt_tool.load(parse_model(model_text, acme=1))
    (warning,) = opt_tool.compile(model).diagnostics
    assert "has no layer" in warning.message and "first of 2" in warning.message
    assert opt_tool.compile(model, format="tflite").diagnostics == ()
