"""Inference on one video: from decoded frames to result rows."""
