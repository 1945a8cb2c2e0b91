"""A score for each pair of a query and a document, from a model that reads both."""
