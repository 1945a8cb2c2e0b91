"""The built-in data on which any recipe can be tried."""
