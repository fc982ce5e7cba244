"""Evaluation of a model on labeled faces."""
