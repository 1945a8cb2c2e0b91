"""Generating text, a token at a time: the key-value cache, sampling and beam search."""
