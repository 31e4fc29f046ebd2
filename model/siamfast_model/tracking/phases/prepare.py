"""Validates a job, and processes its pixels: thumbnails, camera motion and elapsed time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from siamfast_core.checks import check_boxes_in_frame, check_frame_id
from siamfast_core.errors import InvalidInput, Overloaded, SiamFastError
from siamfast_core.types import Ids, create_empty_ids
from siamfast_model.runtime.parallel import ParallelExecutor
from siamfast_model.structures.boxes import to_corners
from siamfast_model.structures.frames import FrameBuffer, FrameResolutions
from siamfast_model.structures.tracks import TrackTable
from siamfast_model.tracking.job import Job
from siamfast_model.tracking.motion.camera import CameraMotion, estimate_camera_motion
from siamfast_model.tracking.motion.continuity import FrameContinuity
from siamfast_model.tracking.phases.predict import FrameTransition
from siamfast_model.tracking.reid.reentry import select_reentry_search
from siamfast_model.tracking.state.clock import Clock
from siamfast_model.tracking.state.session import SessionState
from siamfast_model.tracking.state.status import DEPARTED, TENTATIVE

MAX_FROZEN_TIME = 75.0
"""A frame that repeats for longer is treated as a static scene, and not as a stalled camera."""


class PreparedFrame(NamedTuple):
    """A valid job. The later phases raise no input error."""

    job: Job
    frame_id: int
    tracks: TrackTable
    """The session's tracks without the removed ones."""
    new_ids: Ids
    clock: Clock
    frozen_time: float
    resolutions: FrameResolutions | None = None
    """None if the request neither tracks nor adds targets."""
    camera: CameraMotion = CameraMotion()
    transition: FrameTransition | None = None
    """None if the request does not track."""

    @property
    def frame_buffer(self) -> FrameBuffer:
        assert self.resolutions is not None and self.resolutions.full is not None
        return self.resolutions.full


def prepare_frames(
    jobs: Sequence[Job], executor: ParallelExecutor
) -> list[PreparedFrame | SiamFastError]:
    """Run `prepare_frame` on the jobs in parallel, and return each one's value or error."""
    prepared: dict[int, PreparedFrame | SiamFastError] = {}

    def prepare_job(index: int) -> None:
        try:
            prepared[index] = prepare_frame(jobs[index])
        except SiamFastError as error:
            # The traceback would keep the whole step's frames in a reference cycle.
            prepared[index] = error.with_traceback(None)

    executor.run_all(prepare_job, range(len(jobs)))
    return [prepared[index] for index in range(len(jobs))]


def prepare_frame(job: Job) -> PreparedFrame:
    """Raises InvalidInput or Overloaded if the job is rejected. It may run on any thread."""
    state, request, image = job.state, job.request, job.image
    tracks = _remove_targets(state, request.remove_ids) if len(request.remove_ids) else state.tracks
    frame_id, new_ids = max(state.next_frame_id - 1, 0), create_empty_ids()
    if request.track:
        requested_id = state.next_frame_id if request.frame_id is None else request.frame_id
        frame_id = check_frame_id(requested_id)
    elif not len(request.new_boxes):
        return PreparedFrame(job, frame_id, tracks, new_ids, state.clock, state.frozen_time)
    if image is None:
        raise InvalidInput("an image is needed to track or to add targets")
    if not isinstance(image, FrameResolutions):
        image = FrameResolutions.from_frame(image, state.high_resolution_frame_count > 0)
    assert image.full is not None
    if len(request.new_boxes):
        tracks, new_ids = _validate_new_targets(job, tracks, image.gray_thumbnail.size)

    is_in_frame, camera = tracks.status != DEPARTED, CameraMotion()
    if state.reference_image and (len(tracks) or state.high_resolution_frame_count):
        corners = to_corners(tracks.boxes[is_in_frame])
        camera = estimate_camera_motion(state.reference_image, image.gray_thumbnail, corners)
    elif state.frame_size and state.frame_size != image.gray_thumbnail.size:
        camera = CameraMotion.from_resize(state.frame_size, image.gray_thumbnail.size)
    if not request.track:
        clock, frozen_time = state.clock, state.frozen_time
        return PreparedFrame(job, frame_id, tracks, new_ids, clock, frozen_time, image, camera)

    frame_count = 1 + len(job.skipped_frames)
    continuity = FrameContinuity(state, image, camera, frame_count)
    clock, elapsed, rescale = state.clock.advance(
        frame_id, request.timestamp_s, frame_count, continuity
    )
    reentry = None
    if state.reference_image and not is_in_frame.all():
        reentry = select_reentry_search(
            tracks, state.reference_image, image.gray_thumbnail, int(clock.now)
        )
    # The time of repeated frames is deferred, and is added to the first frame that differs.
    frozen_time = deferred_time = 0.0
    if not camera.is_frozen:
        deferred_time = state.frozen_time * (state.frozen_time < MAX_FROZEN_TIME)
        elapsed += deferred_time
    elif state.untracked_camera_matrix is not None:
        elapsed *= bool(tracks.age.any())
    else:
        frozen_time, elapsed = state.frozen_time + elapsed, 0.0
    transition = FrameTransition(
        tracks, image.full, camera, elapsed, rescale, deferred_time, reentry
    )
    return PreparedFrame(
        job, frame_id, tracks, new_ids, clock, frozen_time, image, camera, transition
    )


def _remove_targets(state: SessionState, ids: Ids) -> TrackTable:
    if len(unknown_ids := np.setdiff1d(ids, state.ids)):
        raise InvalidInput(f"cannot remove id {unknown_ids[0]}: the session has no such target")
    return state.tracks[~np.isin(state.tracks.ids, ids) | (state.tracks.status == TENTATIVE)]


def _validate_new_targets(
    job: Job, tracks: TrackTable, frame_size: tuple[int, int]
) -> tuple[TrackTable, Ids]:
    """Return `tracks`, without tentative ones if `max_targets` requires it, and the new ids."""
    request, is_tentative = job.request, tracks.status == TENTATIVE
    check_boxes_in_frame(request.new_boxes, *frame_size)
    if (ids := request.new_ids) is None:
        ids = job.state.get_next_ids(len(request.new_boxes))
    target_count = len(np.union1d(tracks.ids[~is_tentative], ids))
    if target_count > job.max_targets:
        raise Overloaded(f"{target_count} targets would be over the limit of {job.max_targets}")
    if target_count + np.count_nonzero(is_tentative) > job.max_targets:
        tracks = tracks[~is_tentative]
    return tracks, ids
