"""Readers, the token store, the order of examples and packing. All of it runs on the host, without JAX."""
