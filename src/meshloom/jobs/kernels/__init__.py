"""Choosing an accelerator's kernels for a job, and trying them first."""
