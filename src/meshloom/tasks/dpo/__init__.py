"""Learning from preferences between two answers."""
