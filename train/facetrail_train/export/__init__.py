"""Exports trained networks as the files of a model."""
