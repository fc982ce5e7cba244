"""The format of a stored model, its networks, and the back ends that run them."""
