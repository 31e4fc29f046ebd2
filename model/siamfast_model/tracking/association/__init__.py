"""Association of detections with tracks: matching, correction and track creation."""
