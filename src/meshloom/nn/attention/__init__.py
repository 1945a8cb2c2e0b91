"""Attention: the layer, the spec that says what it computes, and the back ends that compute it."""
