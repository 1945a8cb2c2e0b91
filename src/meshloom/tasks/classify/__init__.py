"""Classes or numbers for each text, or for each pair of texts."""
