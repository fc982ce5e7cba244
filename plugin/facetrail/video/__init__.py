"""Video, image and audio input and output: demuxing, decoding, color conversion and encoding."""
