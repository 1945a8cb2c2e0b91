"""A run directory's life: its config, its logs and its export."""
