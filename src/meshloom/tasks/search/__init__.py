"""What `embed` and `rerank` share: queries with their documents, from files to batches and rankings."""
