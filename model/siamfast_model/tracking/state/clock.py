"""A session's time, in frame intervals.

Frame ids are counts, and are always trusted. Timestamps are measurements: one that is far from the
expected time is checked against the frames. After the frames have contradicted the timestamps, as
when frames get arrival timestamps, each frame counts as one interval unless it shows a gap.
"""

from dataclasses import dataclass, replace
from statistics import fmean, median_low
from typing import NamedTuple, Protocol

MEDIAN_WINDOW = 15
UNRELIABLE_WINDOW = 64
"""Timestamps are trusted again after this many frames without a contradiction."""
MIN_STEP = 1e-9
MAX_ELAPSED_FRAMES = 1e4
MAX_UNCHECKED_RATIO = 3.5
"""A step within this factor of the frame interval is accepted without comparing the frames."""
MAX_UNRELIABLE_RATIO = 1.5
"""The corresponding upper limit while timestamps are unreliable."""
MAX_STALL_S, MAX_STALL_FRAMES = 10.0, 100
"""A step over both, between continuous frames, is a clock jump and not a delay in delivery."""


class FrameEvidence(Protocol):
    """Pixel-based tests of the time elapsed since the last tracked frame."""

    def indicates_gap(self, elapsed: float) -> bool: ...

    def indicates_shorter_interval(self) -> bool: ...


class Tick(NamedTuple):
    clock: "Clock"
    elapsed: float
    """In frame intervals."""
    rescale: float
    """The new frame interval divided by the previous one."""


@dataclass(frozen=True)
class Clock:
    now: float = 0.0
    frame_id: int | None = None
    timestamp_s: float | None = None
    """Both of the last tracked frame."""
    steps: tuple[float, ...] = ()
    """The latest steps between frames, in seconds if `in_seconds`, and else in frame ids."""
    in_seconds: bool = False
    unreliable_frames: int = 0
    """For how many more frames the timestamps are treated as unreliable."""
    durations_s: tuple[float, ...] = ()
    """While they are unreliable: each recent step divided by the intervals that it counted as."""

    def advance(
        self, frame_id: int, timestamp_s: float | None, frame_count: int, evidence: FrameEvidence
    ) -> Tick:
        """Advance by `frame_count` received frames: the tracked one and those skipped before it."""
        step, in_seconds = None, self.in_seconds
        if timestamp_s is not None and self.timestamp_s is not None:
            step, in_seconds = timestamp_s - self.timestamp_s, True
        elif self.frame_id is not None and timestamp_s is None and self.timestamp_s is None:
            step, in_seconds = frame_id - self.frame_id, False
        clock = self if in_seconds == self.in_seconds else Clock(in_seconds=in_seconds)
        if step is None or step < 0:
            tick = Tick(clock, frame_count, 1.0)
        elif clock.unreliable_frames:
            tick = clock._count_unreliable_step(step, frame_count, evidence)
        elif in_seconds and clock._is_contradicted(step, frame_count, evidence):
            tick = Tick(clock._record_contradiction(step / frame_count), frame_count, 1.0)
        else:
            tick = clock._count_step(step, frame_count)
        clock = replace(
            tick.clock, now=self.now + tick.elapsed, frame_id=frame_id, timestamp_s=timestamp_s
        )
        return Tick(clock, float(tick.elapsed), tick.rescale)

    def _count_step(self, step: float, frame_count: int) -> Tick:
        """Accept `step`. The frame interval is the median of the latest steps."""
        if step <= MIN_STEP:
            return Tick(self, frame_count, 1.0)
        steps = (*self.steps[1 - MEDIAN_WINDOW :], step / frame_count)
        interval = median_low(steps)
        rescale = _compute_rescale(interval, median_low(self.steps or steps))
        return Tick(replace(self, steps=steps), min(step / interval, MAX_ELAPSED_FRAMES), rescale)

    def _is_contradicted(self, step_s: float, frame_count: int, evidence: FrameEvidence) -> bool:
        if step_s <= MIN_STEP:
            return True
        if not self.steps:
            return False
        ratio = step_s / frame_count / median_low(self.steps)
        if ratio > MAX_UNCHECKED_RATIO:
            return not evidence.indicates_gap(ratio * frame_count)
        return ratio < 1 / MAX_UNCHECKED_RATIO and not evidence.indicates_shorter_interval()

    def _record_contradiction(self, duration_s: float) -> "Clock":
        """Record that a step of `duration_s` was one frame interval."""
        durations_s = self.durations_s or tuple(median_low(self.steps) for _ in self.steps)
        if duration_s > _compute_max_stall(durations_s or (duration_s,)):
            return self
        return self._append_duration(durations_s, duration_s, duration_s, UNRELIABLE_WINDOW)

    def _count_unreliable_step(
        self, step_s: float, frame_count: int, evidence: FrameEvidence
    ) -> Tick:
        duration_s, elapsed = step_s / frame_count, float(frame_count)
        interval_s = _estimate_interval((*self.durations_s, duration_s))
        ratio = duration_s / interval_s
        if ratio > MAX_UNRELIABLE_RATIO and evidence.indicates_gap(ratio * frame_count):
            elapsed = min(ratio * frame_count, MAX_ELAPSED_FRAMES)
        elif not 1 / MAX_UNCHECKED_RATIO <= ratio <= MAX_UNCHECKED_RATIO:
            return Tick(self._record_contradiction(duration_s), elapsed, 1.0)
        clock = self._append_duration(
            self.durations_s, duration_s, step_s / elapsed, self.unreliable_frames - 1
        )
        if clock.unreliable_frames:
            return Tick(clock, elapsed, 1.0)
        rescale = _compute_rescale(median_low(clock.steps or (interval_s,)), interval_s)
        return Tick(
            replace(clock, durations_s=()), min(elapsed / rescale, MAX_ELAPSED_FRAMES), rescale
        )

    def _append_duration(
        self, durations_s: tuple[float, ...], step_s: float, duration_s: float, frame_count: int
    ) -> "Clock":
        """Append one step, and treat timestamps as unreliable for `frame_count` more frames."""
        return replace(
            self,
            steps=(*self.steps[1 - MEDIAN_WINDOW :], step_s) if step_s > MIN_STEP else self.steps,
            durations_s=(*durations_s[1 - UNRELIABLE_WINDOW :], duration_s),
            unreliable_frames=frame_count,
        )


def _compute_rescale(interval: float, previous_interval: float) -> float:
    return min(max(interval / previous_interval, 1e-2), 1e2)


def _compute_max_stall(durations_s: tuple[float, ...]) -> float:
    return max(MAX_STALL_S, MAX_STALL_FRAMES * median_low(durations_s))


def _estimate_interval(durations_s: tuple[float, ...]) -> float:
    """The mean duration, because the median of a burst pattern is the step within a burst.

    Clock jumps are excluded, and the longest duration is clipped to the second longest, so that
    a pause counts only if it recurs.
    """
    max_stall_s = _compute_max_stall(durations_s)
    ordered = sorted(duration_s for duration_s in durations_s if duration_s <= max_stall_s)
    if len(ordered) > 1 and ordered[-2] > MIN_STEP:
        ordered[-1] = ordered[-2]
    return max(fmean(ordered), MIN_STEP)
