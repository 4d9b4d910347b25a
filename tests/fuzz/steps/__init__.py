"""A step extends a graph from one value, or gives None if it cannot. Importing enters them all."""

from fuzz.steps import elementwise, indexing, layers, movement, quantized, regions

__all__ = ["elementwise", "indexing", "layers", "movement", "quantized", "regions"]
