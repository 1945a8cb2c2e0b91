"""The step of an exact run, which gives the same bits on any number of replicas. See docs/exact.md."""
