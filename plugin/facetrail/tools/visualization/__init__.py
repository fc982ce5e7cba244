"""Visualization of results: the video overlay and the HTML report."""
