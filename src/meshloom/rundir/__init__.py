"""The run directory as it is stored: checkpoints, logs, the lock, formats and migrations."""
