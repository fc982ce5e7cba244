"""The version of facetrail. It is a literal so that a source tree that is not installed has it too."""

__version__ = "0.2.0"
