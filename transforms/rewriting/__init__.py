"""The infrastructure for rewrite rules. This package defines no pass.

driver.py       rule sets, the sweep that applies them, and dead-code elimination
tracing.py      reporting of match failures
onnx.py         the rewriter for the `onnx` dialect, with shape inference
matchers.py     preconditions, matchers and builders for `onnx` rules
affine.py       matching ops that compute `x * scale + shift`
barracuda.py    the rewriter for the `barracuda` dialect
builders.py     builders for common `barracuda` layers, with constant folding
expressions.py  building layers with Python operators
scopes.py       a cache that is scoped by region
"""
