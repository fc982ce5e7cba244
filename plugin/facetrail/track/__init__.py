"""Face tracking in video: shot detection, detection scheduling, keyframe selection, track ids and smoothing."""
