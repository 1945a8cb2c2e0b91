"""What `transformers` makes of a folder's tokenizer: its keys, its class and its added tokens."""
