"""Predicting the next token: of running text, or of the completion after a prompt."""
