"""A large pretrained network that makes pseudo-labels for the small networks."""
