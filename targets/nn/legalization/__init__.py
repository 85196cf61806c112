"""Rewrite rules that reduce the IR to the layers that Barracuda computes correctly."""
