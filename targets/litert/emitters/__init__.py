"""Encoding legal layers as LiteRT operators, with one module for each op family."""
