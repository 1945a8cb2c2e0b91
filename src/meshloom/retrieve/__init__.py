"""Dense retrieval: passages, their vectors, and the search among them."""
