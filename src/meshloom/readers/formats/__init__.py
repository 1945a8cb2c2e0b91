"""A parser for each format of file."""
