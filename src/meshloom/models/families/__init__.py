"""A file for each family, and what several of them share. Only `models/registry.py` imports these."""
