"""Looking at a job before it runs: `verify`, `explain` and `plan`."""
