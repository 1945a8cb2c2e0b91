"""What several tasks use: batches, losses, metrics, labels and the preview."""
