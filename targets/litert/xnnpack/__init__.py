"""Rewrites that make layers faster on XNNPACK, the default CPU delegate."""
