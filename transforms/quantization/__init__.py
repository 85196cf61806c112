"""The passes that quantize lowered IR, with the precisions that `opt_tool.quantization` selects."""
