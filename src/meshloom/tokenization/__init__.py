"""Loading, training and saving tokenizers."""
