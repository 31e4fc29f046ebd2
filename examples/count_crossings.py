"""Count the objects that cross a horizontal line, in each direction.

pip install ".[server,detect]"
python examples/count_crossings.py highway.mp4 400 --classes car truck
"""

import argparse
from collections.abc import Iterable

from siamfast_detect import Detector
from siamfast_model import TargetState, Tracker, TrackResult


def count_crossings(results: Iterable[TrackResult], line_y: float) -> tuple[int, int]:
    """Return the downward and upward counts. Hysteresis ignores jitter around the line."""
    was_below_by_id: dict[int, bool] = {}
    down_count = up_count = 0
    for result in results:
        is_tracked = result.states == TargetState.TRACKED
        for target_id, (_, top, _, bottom) in zip(
            result.ids[is_tracked].tolist(), result.boxes[is_tracked], strict=True
        ):
            center_y, margin = (top + bottom) / 2, (bottom - top) / 10
            if abs(center_y - line_y) > margin:
                is_below = bool(center_y > line_y)
                was_below = was_below_by_id.get(target_id, is_below)
                down_count += is_below and not was_below
                up_count += was_below and not is_below
                was_below_by_id[target_id] = is_below
        for target_id in result.removed_ids.tolist():
            was_below_by_id.pop(target_id, None)
    return down_count, up_count


def main() -> None:
    parser = argparse.ArgumentParser(description="Count the objects that cross a line in a video.")
    parser.add_argument("video")
    parser.add_argument("line_y", type=float, help="the line's y coordinate, in pixels")
    parser.add_argument("--classes", nargs="+", help="default: all")
    args = parser.parse_args()
    results = Tracker().track_video(
        args.video, detector=Detector(classes=args.classes), detect_every=5
    )
    print("{} down, {} up".format(*count_crossings(results, args.line_y)))


if __name__ == "__main__":
    main()
