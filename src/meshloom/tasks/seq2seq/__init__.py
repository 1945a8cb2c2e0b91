"""Tasks for encoder-decoders: translation, span corruption, and mixtures of any pairs of texts."""
