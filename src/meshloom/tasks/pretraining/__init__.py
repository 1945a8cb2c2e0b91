"""BERT's pretraining: masked words, and whether one text follows another."""
