"""Infrastructure for both dialects: tensor types, dimensions, constants, traits, diagnostics."""
