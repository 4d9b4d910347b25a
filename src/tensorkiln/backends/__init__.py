"""Ways to run a module, and the `Program` that users call them through."""
