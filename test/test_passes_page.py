"""docs/passes.md lists every pass and option, and its examples match the tool's output.

After changing a pass, run `python test/test_passes_page.py` to regenerate the examples.
"""

import re
from difflib import SequenceMatcher
from pathlib import Path

import pytest

import opt_tool
from opt_tool.pipelines import LayoutNhwc
from support.commands import run_command
from support.round_trips import build_model

PAGE_PATH = Path(__file__).parents[1] / "docs" / "passes.md"
SECTION_PATTERN = re.compile(r"^### (\S+)\n(.*?)(?=^##|\Z)", re.M | re.S)
EXAMPLE_PATTERN = re.compile(r"```diff\n(.*?)```", re.S)
CONSTANT_PATTERN = re.compile(
    r"(.*(%\w+) = (?:onnx.Constant|barracuda.constant) dense<(.*)> : (.*)\n)"
)

LOWERING_PASS = "convert-onnx-to-barracuda"
CONV_GRAPH = "(float[1,3,8,8] x) => (y) <float[2,3,1,1] w> { y = Conv(x, w) }"
DENSE_RELU_GRAPH = "(float[1,4] x) => (y) <float[4,6] w> { a = MatMul(x, w) y = Relu(a) }"
SWISH_BODY = "{ a = Sigmoid(x) y = Mul(x, a) }"

# Each entry is (setup passes, the pass with its options, an ONNX graph or MLIR function).
# fmt: off
EXAMPLES = [
    ("", "layout-nhwc", """(float[1,3,8,8] x) => (y) <float[2,3,1,1] w, float two = {2}>
        { a = Conv(x, w) b = Mul(a, two) y = Relu(b) }"""),
    ("", "layout-nchw", CONV_GRAPH),
    ("", "optimize-onnx", """(float[1,8,8,3] x) => (y)
        { a = Transpose<perm=[0,3,1,2]>(x) b = Relu(a) y = Transpose<perm=[0,2,3,1]>(b) }"""),
    ("", "simplify", """(float[5,4] x) => (y) <float one = {1}, float two = {2}>
        { a = Identity(x) b = Add(one, two) y = Mul(a, b) }"""),
    ("", "fold-constants", "(float[5,4] x) => (y) <float k = {4}> { a = Sqrt(k) y = Mul(x, a) }"),
    ("", "remove-no-ops", "(float[5,4] x) => (y) <float k = {1}> { a = Mul(x, k) y = Relu(a) }"),
    ("", "contract-layers", "(float[5,4] x) => (y) { y = Concat<axis=1>(x, x, x) }"),
    ("", "contract-shapes",
     "(float[N,T] x) => (y) <int64[1] i = {1}> { s = Shape(x) y = Gather(s, i) }"),
    ("", "squeeze-to-reshape", """(float[1,5,4] x) => (y) <int64[1] axes = {0}>
        { a = Squeeze(x, axes) y = Flatten<axis=0>(a) }"""),
    ("", "infer-shapes", """func.func @main_graph(%x: tensor<5x4xf32>) -> tensor<*xf32> {
        %y = "onnx.Transpose"(%x) : (tensor<5x4xf32>) -> tensor<*xf32>
        onnx.Return %y : tensor<*xf32> }"""),
    ("", "recognize-composites", f"(float[5,4] x) => (y) {SWISH_BODY}"),
    ("", "recognize-spatial", """(float[1,4,3,3] x) => (y)
        <int64[6] split = {1,1,2,2,3,3}, int64[4] merged = {1,1,6,6}>
        { a = Reshape(x, split) b = Transpose<perm=[0,1,4,2,5,3]>(a) y = Reshape(b, merged) }"""),
    ("", "expand-contrib", """func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
        %y = "onnx.Custom"(%x, %x) {function_name = "BiasGelu", domain_name = "com.microsoft"}
          : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
        return %y : tensor<4xf32> }"""),
    ("", "expand-quantized", """(uint8[1,4] x) => (y)
        <float s = {0.5}, uint8 z = {128}, uint8[4,1] w = {1,2,3,4}>
        { y = QLinearMatMul(x, s, z, w, s, z, s, z) }"""),
    ("", "expand-formulas", """(float[1,6,4] cache, float[1,2,4] update) => (y)
        { y = TensorScatter(cache, update) }"""),
    ("", "expand-operators", '(float[5,4] x) => (y) { y = Einsum<equation="ik,jk->ij">(x, x) }'),
    ("", "fuse-linear", """(float[1,3,8,8] x) => (y)
        <float[2,3,1,1] w, float[2] scale, float[2] bias, float[2] mean, float[2] variance>
        { a = Conv(x, w) y = BatchNormalization(a, scale, bias, mean, variance) }"""),
    ("", "fold-padding", """(float[1,3,8] x) => (y) <float[2,3,3] w, int64[6] pads = {0,0,2,0,0,0}>
        { a = Pad(x, pads) y = Conv(a, w) }"""),
    ("", "split-dense", """(float[5,4] x) => (y, z) <float[4,6] w, int64[2] sizes = {2,4}>
        { a = MatMul(x, w) y, z = Split<axis=1>(a, sizes) }"""),
    ("", "select-rows-early", """(float[5,4] x) => (y) <float[4,6] w, int64[1] i = {0}>
        { a = MatMul(x, w) y = Gather(a, i) }"""),
    (LOWERING_PASS, "fuse-dense-bias",
     "(float[1,4] x) => (y) <float[4,6] w, float[6] b> { a = MatMul(x, w) y = Add(a, b) }"),
    (LOWERING_PASS, "fuse-activations", DENSE_RELU_GRAPH),
    (LOWERING_PASS, "share-weights",
     "(float[1,256] x) => (y) <float[256,64] w> { a = MatMul(x, w) y = Gemm<transB=1>(a, w) }"),
    ("", "carry-channels-last", """(float[1,3,8,8] x, bool flag) => (y)
        <float[2,3,1,1] w1, float[2,3,1,1] w2>
        { y = If(flag) <then_branch = t () => (a) { a = Conv(x, w1) },
                        else_branch = e () => (b) { b = Conv(x, w2) }> }"""),
    ("", "assign-layout", CONV_GRAPH),
    ("assign-layout", LOWERING_PASS, CONV_GRAPH),
    (LOWERING_PASS, "fold-transposes",
     """(float[1,3,8,8] x) => (y) <float[3,3,1,1] w1, float[2,3,1,1] w2>
        { a = Conv(x, w1) y = Conv(a, w2) }"""),
    (LOWERING_PASS, "eliminate-boundary-permutations", CONV_GRAPH),
    ("layout-nhwc", "convert-barracuda-to-onnx", DENSE_RELU_GRAPH),
    ("", "validate-nchw", "(float[5,4] x, float[2] extra) => (y) { y = Relu(x) }"),
    ("", "validate-nhwc", "(float[4,4] x) => (y) { y = Det(x) }"),
    ("", "preserve{names=a}", "(float[5,4] x) => (y) { a = Relu(x) y = Neg(a) }"),
    ("", "cut{inputs=a outputs=b}", "(float[5,4] x) => (y) { a = Relu(x) b = Neg(a) y = Exp(b) }"),
    ("", "bind{inputs=gain=4}",
     "(float[5,4] x, float gain) => (y) { a = Sqrt(gain) y = Mul(x, a) }"),
    ("", "fix-input-shapes{shapes=x=5x4}", "(float[N,4] x) => (y) { y = Relu(x) }"),
    ("", "approximate{reflect-padding=true}", """(float[1,3,8] x) => (y)
        <float[2,3,3] w, int64[6] pads = {0,0,1,0,0,1}>
        { a = Pad<mode="reflect">(x, pads) y = Conv(a, w) }"""),
    ("layout-nhwc", "decompose{layers=swish}", f"(float[1,4] x) => (y) {SWISH_BODY}"),
    ("", "set-profile{device=gpu}", "(float[1,4] x) => (y) { y = Relu(x) }"),
    ("", "enable-fast-math", "(float[1,4] x) => (y) { y = Relu(x) }"),
    ("layout-nhwc", "quantize-fp16", DENSE_RELU_GRAPH),
    ("layout-nhwc", "prepare-quantization{static=true}", f"(float[1,4] x) => (y) {SWISH_BODY}"),
    ("layout-nhwc", "apply-quantization{default=dynamic}", CONV_GRAPH),
    ("layout-nhwc", "prepare-litert", "(float[1,4] x) => (y) { y = Softsign(x) }"),
    ("layout-nhwc", "litert-types", "(float16[1,4] x) => (y) { y = Relu(x) }"),
    ("layout-nhwc", "litert-tune", """(float[1,32,8,8] x) => (y)
        <float[8,32,1,1] w, int64[4] sizes = {1,32,32,32}>
        { a = Resize<mode="linear">(x, , , sizes) y = Conv(a, w) }"""),
    ("layout-nhwc", "litert-gpu", """(float[1,4] x) => (y) <float factor = {1e6}>
        { y = Mul(x, factor) }"""),
    ("layout-nhwc", "litert-layers", f"(float[1,4] x) => (y) {SWISH_BODY}"),
    ("layout-nhwc", "litert-int8", """(int8[1,4] x) => (y) <float scale = {0.5}, int8 zero = {1}>
        { a = DequantizeLinear(x, scale, zero) b = Add(a, a)
          y = QuantizeLinear(b, scale, zero) }"""),
    ("layout-nhwc", "prepare-nn", "(float[1,4] x) => (y) { y = HardSwish(x) }"),
]
# fmt: on
EXAMPLE_BY_PASS_NAME = {example[1].partition("{")[0]: example for example in EXAMPLES}


def format_ops(model):
    """Return the printed ops of `model`, abbreviated as described in docs/passes.md."""
    ir_text = re.sub(r" loc\(.*\)$", "", opt_tool.to_text(model), flags=re.M)
    for line, value_name, literal, type_text in CONSTANT_PATTERN.findall(ir_text):
        literal = f"[{literal}]" if type_text == "tensor<1xi64>" else literal
        inlined_text = literal if "i64" in type_text or len(literal) < 5 else "const"
        ir_text = re.sub(rf"{value_name}\b", inlined_text, ir_text.replace(line, ""))
    ir_text = re.sub(r" : \(.*\) -> ", " : ", ir_text)
    ir_text = re.sub(r' : (s?i64|f32)(?=[],}])|}>|<{|"(?=onnx\.\w+"\()|"(?=\()', "", ir_text)
    ir_text = re.sub(r"tensor<(.*?)>", r"\1", ir_text).replace("1x1x1x1x1x", "..")
    return re.findall(r"^    (?!onnx.Return|func.return)(.*)", ir_text, re.M)


def format_signature(model):
    def format_ports(direction):
        shape_by_name = {
            name: port["shape"] for name, port in opt_tool.report(model)[direction].items()
        }
        return ", ".join(
            f"{name}: {'x'.join(str(size or '?') for size in shape) or 'scalar'}"
            for name, shape in shape_by_name.items()
        )

    return f"({format_ports('inputs')}) -> ({format_ports('outputs')})"


def format_example(pass_name):
    setup_passes, pass_spec, source_text = EXAMPLE_BY_PASS_NAME[pass_name]
    is_onnx = not source_text.startswith("func.func")
    input_model = (
        opt_tool.load(build_model(f"g {source_text}", 24))
        if is_onnx
        else opt_tool.parse(source_text)
    )
    input_model = opt_tool.compile(input_model, setup_passes) if setup_passes else input_model
    output_model = opt_tool.compile(input_model, pass_spec)
    old_lines, new_lines = format_ops(input_model), format_ops(output_model)
    if is_onnx and format_signature(input_model) != format_signature(output_model):
        old_lines, new_lines = (
            [format_signature(input_model), *old_lines],
            [format_signature(output_model), *new_lines],
        )
    if pass_name in ("set-profile", "enable-fast-math"):
        added_attributes = (
            output_model.module.attributes.keys() - input_model.module.attributes.keys()
        )
        new_lines.insert(0, f"module attributes {{{', '.join(added_attributes)}}}")
    if pass_name.startswith("validate"):
        new_lines += [
            f"warning: {warning['message']}"
            for warning in opt_tool.report(output_model)["warnings"]
        ]
    assert old_lines != new_lines, f"{pass_name} does not change its example"
    diff_lines = [f"# {pass_spec}"] * (pass_spec != pass_name)
    for tag, old_start, old_end, new_start, new_end in SequenceMatcher(
        None, old_lines, new_lines
    ).get_opcodes():
        diff_lines += [
            f"{' ' if tag == 'equal' else '-'} {line}" for line in old_lines[old_start:old_end]
        ]
        diff_lines += [f"+ {line}" for line in new_lines[new_start:new_end] if tag != "equal"]
    return "".join(f"{line}\n" for line in diff_lines)


def list_pass_options():
    """Return {pass name: {option name: default value}}, parsed from `--list-passes`."""
    pass_listing = run_command("--list-passes").stdout
    return {
        name: dict(re.findall(r"^ +([\w-]+)=\S+(?: \(default: (.*)\))?", options, re.M))
        for name, options in re.findall(r"^(\S+).*\n((?: .*\n)*)", pass_listing, re.M)
    }


def read_sections():
    return dict(SECTION_PATTERN.findall(PAGE_PATH.read_text(encoding="utf-8")))


def test_every_pass_and_option_is_listed():
    def parse_options(section):
        headings = " ".join(re.findall(r"^- (.*?):", EXAMPLE_PATTERN.sub("", section), re.M))
        return dict(re.findall(r"`([\w-]+)=?(.*?)`", headings))

    assert {
        name: parse_options(section) for name, section in read_sections().items()
    } == list_pass_options()


@pytest.mark.parametrize("optimize", [True, False])
def test_pipeline_stages_are_listed_in_order(optimize):
    sentence = re.search(r"It runs (.*?)\.\n", read_sections()["layout-nhwc"], re.S)[1]
    listed_stages = re.findall(r"`([\w-]+)`(\\\*)?", sentence)
    stages = LayoutNhwc(optimize=optimize).get_passes(
        opt_tool.load(build_model(f"g {CONV_GRAPH}")).module
    )
    assert [name for name, optional_marker in listed_stages if optimize or not optional_marker] == [
        stage.name for stage in stages
    ]


@pytest.mark.parametrize("pass_name", list_pass_options())
def test_example_matches_tool_output(pass_name):
    assert EXAMPLE_PATTERN.findall(read_sections()[pass_name]) == [format_example(pass_name)]


if __name__ == "__main__":

    def update_section(section_match):
        return EXAMPLE_PATTERN.sub(
            lambda _: f"```diff\n{format_example(section_match[1])}```", section_match[0]
        )

    PAGE_PATH.write_text(
        SECTION_PATTERN.sub(update_section, PAGE_PATH.read_text(encoding="utf-8")), encoding="utf-8"
    )
