"""Training with LoRA: what trains, the frozen base, and the adapter that comes of it."""
