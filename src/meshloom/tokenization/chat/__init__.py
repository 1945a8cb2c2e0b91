"""Chat templates: from a conversation to its ids, and to the tokens of each assistant's turn."""
