"""The back end that hands a graph to XLA. Every module here but `quotients` imports JAX."""
