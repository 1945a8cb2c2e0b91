"""The tasks. `task.py` says what one consists of, and `registry.py` lists them."""
