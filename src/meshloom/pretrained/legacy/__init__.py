"""Checkpoints of TensorFlow and T5X, under the names that `transformers` gives their tensors."""
