"""State, step, loop and optimizers, for any model and any task."""
