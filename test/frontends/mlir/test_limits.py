"""Parser limits on nesting depth and result count, text encodings, and dominance."""

import pytest

import opt_tool
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.verifier import verify_module

RELU_CHAIN = """func.func @f(%x: tensor<2xf32>) -> tensor<2xf32> {
  %a = "onnx.Relu"(%x) : (tensor<2xf32>) -> tensor<2xf32> loc("é")
  %b = "onnx.Relu"(%a) : (tensor<2xf32>) -> tensor<2xf32> loc("ü")
  %c = "onnx.Relu"(%b) : (tensor<2xf32>) -> tensor<2xf32>
  onnx.Return %c : tensor<2xf32>
}
"""


@pytest.mark.parametrize(
    "text",
    [
        "module {" * 5000,
        '"builtin.module"() ({' * 5000,
        "module attributes {a = " + "[" * 5000,
        "module attributes {a = " + "{a = " * 5000,
        "func.func @f(%x: " + "!onnx.Seq<" * 5000,
        "func.func @f(%x: " + "(" * 5000,
        "module {} loc(" + "fused[" * 5000,
        "module attributes {a = affine_map<(a) -> " + "(" * 5000,
        "module {} loc(#a)\n#a = loc(#a)",
        "#a0 = [1]\n" + "".join(f"#a{i + 1} = [#a{i}, #a{i}]\n" for i in range(99)) + "module {}",
    ],
    ids=lambda text: text[:40],
)
def test_deep_nesting_is_rejected(text):
    with pytest.raises(InputError, match="exceeds the limit"):
        opt_tool.parse(text)


def test_op_with_thousands_of_named_results_round_trips():
    result_count = 3000
    result_types = ", ".join(["tensor<1xf32>"] * result_count)
    result_locations = "".join(f'("part{i}"' for i in range(result_count)) + ")" * result_count
    text = f"""func.func @f(%x: tensor<{result_count}xf32>) {{
      %r:{result_count} = "onnx.Split"(%x) : (tensor<{result_count}xf32>)
        -> ({result_types}) loc("split"{result_locations})
      onnx.Return
    }}"""
    assert f'loc("split"{result_locations})' in opt_tool.to_text(
        opt_tool.compile(opt_tool.parse(text), [])
    )


def test_parser_accepts_crlf_and_bom(tmp_path):
    (tmp_path / "M.MLIR").write_text(RELU_CHAIN, encoding="utf-8-sig", newline="\r\n")
    loaded_model = opt_tool.load(tmp_path / "M.MLIR")
    assert opt_tool.to_text(loaded_model) == opt_tool.to_text(opt_tool.parse(RELU_CHAIN))


def test_verifier_checks_dominance():
    module = opt_tool.parse(RELU_CHAIN).module
    first_op, second_op, *_ = module.body.block.first_op.body.ops
    first_op.set_operands(second_op.results)
    with pytest.raises(InputError, match=r"node 'é' .*operand 0 is used before it is defined"):
        verify_module(module)
