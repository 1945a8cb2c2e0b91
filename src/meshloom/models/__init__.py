"""Model families, each a thin arrangement of the shared block."""
