"""Generating text, a token at a time: the key-value cache, logit processors, sampling and beam search."""
