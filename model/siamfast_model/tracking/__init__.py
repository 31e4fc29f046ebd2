"""Tracking state and logic, vectorized over the tracks of many sessions. Start at `step.py`.

A target is an object that the caller sees in results. A track is its row in a `TrackTable`.
Boxes are `cx, cy, w, h` in frame pixels, unless a name says `corners`. Times are in frame intervals
at the session's median frame rate, and can be fractional.
"""
