"""For each job: its examples, its loss and its metrics."""
