"""Rewriting layers into those that LiteRT has operators for."""
