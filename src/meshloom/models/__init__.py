"""What a model is, and its families. `registry.py` lists those, and no other package asks which it has."""
