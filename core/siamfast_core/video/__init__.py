"""Video files, directories of images and cameras, read and written through PyAV."""

from siamfast_core.video.image_directory import list_images
from siamfast_core.video.source import DEFAULT_FPS, Video
from siamfast_core.video.writer import CODECS_BY_SUFFIX, open_video_writer

__all__ = ["CODECS_BY_SUFFIX", "DEFAULT_FPS", "Video", "list_images", "open_video_writer"]
