"""Batches of augmented crops, computed in torch on the training device without synchronizing with it."""
