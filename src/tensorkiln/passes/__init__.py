"""Transformations of whole modules."""
