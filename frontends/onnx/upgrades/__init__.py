"""Conversion of older operators to the newest opset, preserving ONNX Runtime's results."""

from opt_tool.frontends.onnx.upgrades import (
    removed_ops,
    resize,
    semantic_changes,
    signature_changes,
)
from opt_tool.frontends.onnx.upgrades.registry import UPGRADES, upgrade_and_build_node

__all__ = [
    "UPGRADES",
    "removed_ops",
    "resize",
    "semantic_changes",
    "signature_changes",
    "upgrade_and_build_node",
]
