"""What sentence-transformers adds to a model folder."""
