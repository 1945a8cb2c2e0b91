"""Token classification: a tag for each word, which the model gives at the word's first piece."""
