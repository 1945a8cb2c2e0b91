"""Set-up: from a config to a model, a tokenizer, a task, datasets and batches."""
