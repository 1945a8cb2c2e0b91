"""`verify` and `explain` for exact runs."""
