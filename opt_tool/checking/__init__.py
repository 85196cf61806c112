"""`--check`: numeric comparison of a compiled model with its original."""
