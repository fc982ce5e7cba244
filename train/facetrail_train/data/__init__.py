"""Labeled faces and scenes, and their images."""
