"""The `onnx` and `barracuda` dialects, and their shared infrastructure.

onnx/         ONNX operators, with their shape, folding and axis rules
barracuda/    channels-last layers on rank-8 tensors
core/         types, attributes, constants, traits and diagnostics; imports neither dialect

context.py    the xDSL context, which loads the dialects
signature.py  model inputs and outputs
verifier.py   module verification
"""
