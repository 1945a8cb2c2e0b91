"""The model families, one to a file. `registry.py` lists them, and no other package asks which it has."""
