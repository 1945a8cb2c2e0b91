"""`meshloom report`: runs as one HTML page."""
