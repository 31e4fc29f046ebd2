"""Motion estimation: the Kalman filter, camera motion and frame continuity."""
