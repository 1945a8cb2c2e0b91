"""A mixture of experts: the router, its tokens in the order of their experts, and the products."""
