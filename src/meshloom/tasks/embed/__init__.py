"""A vector for each text, so that related texts lie close together."""
