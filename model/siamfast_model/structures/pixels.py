"""Input normalization of all networks: `(bgr - PIXEL_MEAN_BGR) * PIXEL_SCALE`."""

PIXEL_MEAN_BGR = (104, 116, 124)
PIXEL_SCALE = 1 / 58
