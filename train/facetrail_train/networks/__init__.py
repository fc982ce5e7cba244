"""Training the detector and the landmark networks."""
