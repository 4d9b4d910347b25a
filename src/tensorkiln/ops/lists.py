"""Primitives on lists of tensors."""
