"""What each runtime or delegate accepts, and the pieces that a model falls into for it."""
