"""A compiler for trained neural networks."""
