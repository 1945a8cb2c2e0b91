"""The order of examples, packing, batches and the token store. All of it runs on the host, without JAX."""
