"""Kernel generators, each written once for every target."""
