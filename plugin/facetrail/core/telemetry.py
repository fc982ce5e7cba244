"""Disables the telemetry that third-party libraries send by default."""

import os


def disable_telemetry() -> None:
    """Set the environment variables that disable telemetry in this process and its children.

    Call this before the libraries are imported: ONNX Runtime sends an event on import.
    """
    os.environ.update(ORT_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0", HF_HUB_DISABLE_TELEMETRY="1")
