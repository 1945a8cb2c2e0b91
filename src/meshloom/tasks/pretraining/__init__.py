"""BERT's pretraining: masked language modelling and next-sentence prediction."""
