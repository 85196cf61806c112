"""Rewrites for LiteRT's GPU accelerator, and the prediction of what it runs."""
