"""Labelled sequences on disk, in MOTChallenge's layout or GOT-10k's."""

import configparser
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from siamfast_core.errors import InvalidInput
from siamfast_core.sequences.mot import Labels, convert_xywh_to_xyxy, read_mot
from siamfast_core.sequences.tables import read_table
from siamfast_core.types import NO_CLASS, Floats, Pixels
from siamfast_core.video import CODECS_BY_SUFFIX, Video

MOT_LABELS = "gt/gt.txt"
MOT_DETECTIONS = "det/det.txt"
GOT10K_LABELS = "groundtruth.txt"
GOT10K_FPS = 10.0
GOT10K_COVER_LEVELS = 8


@dataclass(frozen=True)
class Sequence:
    """One labelled video. Its files are read lazily."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @cached_property
    def fps(self) -> float:
        info = configparser.ConfigParser()
        try:
            info.read(self.path / "seqinfo.ini", encoding="utf-8-sig")
            fps = info.getfloat("Sequence", "frameRate", fallback=None)
        except (configparser.Error, ValueError) as error:
            raise InvalidInput(f"cannot read {self.path / 'seqinfo.ini'}: {error}") from None
        return fps or (self.open_video().fps if self._is_mot else GOT10K_FPS)

    @cached_property
    def labels(self) -> Labels:
        return read_mot(self.path / MOT_LABELS) if self._is_mot else _read_got10k(self.path)

    @cached_property
    def detections(self) -> Labels | None:
        path = self.path / MOT_DETECTIONS
        return read_mot(path) if path.exists() else None

    def open_video(self) -> Video:
        if (self.path / "img1").is_dir():
            return Video(self.path / "img1")
        videos = sorted(
            path for path in self.path.glob("[!.]*") if path.suffix.lower() in CODECS_BY_SUFFIX
        )
        videos = [path for path in videos if path.stem == "video"] or videos
        if len(videos) > 1:
            raise InvalidInput(f"{self.path} holds several videos: name the labelled one video.*")
        return Video(videos[0] if videos else self.path)

    def read_frames(self) -> Iterator[Pixels]:
        return iter(self.open_video())

    @property
    def _is_mot(self) -> bool:
        return (self.path / MOT_LABELS).exists()


def _read_got10k(directory: Path) -> Labels:
    rows = read_table(directory / GOT10K_LABELS, "left, top, width, height").rows
    frame_count = len(rows)
    if not rows or len(rows[0]) != 4:
        raise InvalidInput(
            f"{directory / GOT10K_LABELS} must have rows of left, top, width, height"
        )

    def read_frame_labels(name: str, default: float) -> Floats:
        if not (directory / name).exists():
            return np.full(frame_count, default, np.float32)
        values = np.array(read_table(directory / name, "value").rows, np.float32).ravel()
        if len(values) != frame_count:
            raise InvalidInput(
                f"{directory / name} has {len(values)} values for {frame_count} boxes"
            )
        return values

    labels = Labels(
        frames=np.arange(frame_count),
        ids=np.ones(frame_count, np.int64),
        boxes=convert_xywh_to_xyxy(np.array(rows, np.float64)),
        scores=np.ones(frame_count, np.float32),
        class_ids=np.full(frame_count, NO_CLASS, np.int64),
        visibility=read_frame_labels("cover.label", GOT10K_COVER_LEVELS)
        / np.float32(GOT10K_COVER_LEVELS),
    )
    return labels[read_frame_labels("absence.label", 0) == 0]


def _iterate_sequences(directory: Path) -> Iterator[Sequence]:
    if (directory / MOT_LABELS).exists() or (directory / GOT10K_LABELS).exists():
        yield Sequence(directory)
        return
    for child in sorted(directory.iterdir()):
        if child.is_dir() and not child.name.startswith("."):
            yield from _iterate_sequences(child)


def find_sequences(root: Path) -> list[Sequence]:
    """Return the sequence at `root`, or all sequences below it, sorted by path."""
    if not root.is_dir():
        raise InvalidInput(f"{root} is not a directory")
    sequences = list(_iterate_sequences(root))
    if not sequences:
        raise InvalidInput(f"no directory in {root} has {MOT_LABELS} or {GOT10K_LABELS}")
    return sequences
