"""The job of a user's own model."""
