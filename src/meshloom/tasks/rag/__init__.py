"""Answering questions with retrieved passages in front of them."""
