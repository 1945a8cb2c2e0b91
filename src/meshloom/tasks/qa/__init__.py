"""Extractive question answering, as in SQuAD 1.1 and 2.0."""
