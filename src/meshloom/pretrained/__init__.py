"""Weights and configs in other libraries' formats, as tables of names."""
