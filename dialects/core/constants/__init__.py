"""Constant tensors, in the IR and in its textual form.

attribute.py     the attribute that stores a tensor
mmap.py          chunked access to memory-mapped tensors
syntax.py        parsing of `dense<...>` and `#onnx.stored<...>`
literals.py      conversion between elements and text
strings.py       MLIR string literals
weights_file.py  the external file for large tensors
"""
