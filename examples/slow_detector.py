"""Get a box and a stable id on every frame from a detector that is slower than the frame rate.

pip install ".[detect]"
siamfast serve &
python examples/slow_detector.py VIDEO_OR_CAMERA_URL
"""

import argparse
from collections.abc import Callable

from siamfast_client import Client, Detections, TargetState
from siamfast_core.types import Pixels
from siamfast_detect import Detector


def main(
    argv: list[str] | None = None,
    load_detector: Callable[[], Callable[[Pixels], Detections]] = Detector,
) -> None:
    parser = argparse.ArgumentParser(description="Track the objects that DETR detects in a video.")
    parser.add_argument("video")
    parser.add_argument("--server", default="localhost:50051")
    args = parser.parse_args(argv)

    with Client(args.server) as client, client.session(drop_late="://" in args.video) as session:
        for result in session.track_video(args.video, detector=load_detector()):
            tracked_ids = result.ids[result.states == TargetState.TRACKED]
            print(
                result.frame_id, tracked_ids.tolist(), result.error or result.detections_error or ""
            )


if __name__ == "__main__":
    main()
