"""A loaded model: evaluating, predicting and generating."""
