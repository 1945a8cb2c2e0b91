"""The token store: preparing it, its files, and reading it."""
