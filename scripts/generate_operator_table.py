"""Write the page that says what becomes of each operator.

Run it after adding one:  python scripts/generate_operator_table.py
"""

from pathlib import Path

from opt_tool.dialects.barracuda.operators import OPERATOR_LAYERS
from opt_tool.dialects.onnx.operators.control import CONTROL_FLOW
from opt_tool.dialects.onnx.ops import OPS
from opt_tool.transforms.canonicalization import Simplify
from opt_tool.transforms.lowering.context import register_lowering
from opt_tool.transforms.recognition import ExpandOperators

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
INTRODUCTION = """\
# Operators

<!-- Written by scripts/generate_operator_table.py. -->

What `layout-nhwc` makes of each standard operator. One that *passes through* stays an `onnx` op,
is fed in ONNX order, and exports to `.onnx` unharmed. It gets a warning, or an error with
`strict=true`. So do operators of other domains, and any operator where no layer is exact:

- on strings, sequences, empty tensors or tensors of unknown rank;
- on activations of float8 or int4 types, or with blocked quantisation;
- with axes or steps that are computed at run time;
- in training mode, or with MaxPool's indices or a layer norm's statistics in use.

| fate | count | operators |
|---|--:|---|
"""


def page() -> str:
    passes = (Simplify(), ExpandOperators())
    rewritten = {name for p in passes for rules in p.rules() for name, _ in rules.entries}
    fates = {
        "Lowered to layers": {*register_lowering, *OPERATOR_LAYERS, "Constant", "Shape", "Size"},
        "Rewritten into those, where that is exact": {
            name.removeprefix("onnx.") for name in rewritten
        },
        "Kept, with its body lowered": set(CONTROL_FLOW),
        "Passes through": set(OPS),
    }
    fates["Rewritten into those, where that is exact"] -= set(CONTROL_FLOW)
    left, rows = set(OPS), []
    for fate, op_types in fates.items():
        names = sorted(left & op_types)
        left -= op_types
        rows.append(f"| {fate} | {len(names)} | {', '.join(names)} |\n")
    return INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
