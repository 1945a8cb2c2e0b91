"""Writing text with a model, a token at a time."""
