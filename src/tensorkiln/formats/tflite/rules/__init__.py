"""The meaning of each builtin op, one module to a family."""
