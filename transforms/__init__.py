"""Passes over the IR. `opt_tool.pass_registry` names them; `opt_tool.pipelines` orders them.

Before lowering, on the `onnx` dialect:

fast_math.py       enables rewrites that are not exact
input_shapes.py    makes dynamic input dimensions static
infer_shapes.py    shape inference as a pass
surgery/           subgraph extraction, input binding, preserved tensors, approximations
contrib/           expands ONNX Runtime's own operators into standard operators
canonicalization/  constant folding, CSE, no-op removal, strength reduction
expansion/         expands standard operators that have a kernel only in ONNX runtimes
recognition/       replaces decomposed patterns by one op, and expands ops that have no layer
fusion/            merges adjacent ops; also runs after lowering

Layout and dialect conversion:

layout/            assigns an axis order to every tensor, and folds the remaining transposes
lowering/          converts the `onnx` dialect to `barracuda` layers
validate.py        diagnostics before and after lowering

After lowering, on request:

quantization/      float16 and integer weights, and quantize-dequantize pairs

Run by the targets:

raising/           converts `barracuda` layers to the `onnx` dialect
decomposition/     rewrites layers that a target does not support

Infrastructure:

rewriting/         the rewrite driver with dead-code elimination, matchers and builders
analysis/          read-only analyses, such as value ranges and rounding sensitivity
target_profile.py  the capabilities and costs of the target
"""
