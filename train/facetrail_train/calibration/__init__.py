"""Fits the parameters that depend on a trained cascade: pose correction, `quality`, appearance and thresholds."""
