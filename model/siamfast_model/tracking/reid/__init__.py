"""Re-identification of lost tracks, and of departed tracks that re-enter the frame."""
