"""A run from its start to its export: when it evaluates, saves and stops."""
