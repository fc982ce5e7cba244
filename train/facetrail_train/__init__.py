"""Training and evaluation of facetrail models."""

from facetrail.core.telemetry import disable_telemetry

disable_telemetry()  # before the exporter imports ONNX Runtime
