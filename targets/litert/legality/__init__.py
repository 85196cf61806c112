"""The legality table of LiteRT. Each op family has a module of rows, which table.py merges."""
