"""Finds the faces of single frames, with the detector or from user-provided boxes."""
