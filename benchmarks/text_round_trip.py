"""Time parsing, verifying and printing a file: text_round_trip.py opt-tool|xdsl INPUT.mlir

Prints the CPU seconds, excluding imports, and then the IR in generic syntax.
"""

import io
import re
import sys
import time
from pathlib import Path

TYPED_ATTRIBUTE_PATTERN = re.compile(r"(#onnx\.\w+<[^>]*)> : (tensor<[^>]*>)")
WARM_UP_TEXT = """
"builtin.module"() ({
  "func.func"() <{sym_name = "f", function_type = (tensor<1xf32>) -> tensor<1xf32>}> ({
  ^bb0(%x: tensor<1xf32>):
    %y = "onnx.Relu"(%x) : (tensor<1xf32>) -> tensor<1xf32>
    "func.return"(%y) : (tensor<1xf32>) -> ()
  }) : () -> ()
}) : () -> ()
"""


def round_trip_with_opt_tool(text: str, file_name: str) -> str:
    import opt_tool

    model = opt_tool.parse(text, name=file_name, mmap=True)
    return opt_tool.to_text(model, generic=True, elide_weights=True)


def round_trip_with_xdsl(text: str, file_name: str) -> str:
    from xdsl.context import Context
    from xdsl.dialects.builtin import Builtin
    from xdsl.dialects.func import Func
    from xdsl.parser import Parser
    from xdsl.printer import Printer

    context = Context(allow_unregistered=True)
    context.load_dialect(Builtin)
    context.load_dialect(Func)
    module = Parser(context, text, file_name).parse_module()
    module.verify()
    stream = io.StringIO()
    Printer(stream, print_generic_format=True, print_debuginfo=True).print_op(module)
    return stream.getvalue()


if __name__ == "__main__":
    tool_name, input_path = sys.argv[1:]
    run_round_trip = {"opt-tool": round_trip_with_opt_tool, "xdsl": round_trip_with_xdsl}[tool_name]
    input_text = Path(input_path).read_text(encoding="utf-8")
    if tool_name == "xdsl":
        # Stock xDSL cannot parse the type suffix of an unregistered attribute.
        input_text = TYPED_ATTRIBUTE_PATTERN.sub(r"\1, \2>", input_text)
    run_round_trip(WARM_UP_TEXT, input_path)
    start_seconds = time.process_time()
    output_text = run_round_trip(input_text, input_path)
    print(time.process_time() - start_seconds, output_text, sep="\n")
