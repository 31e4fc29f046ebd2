"""The batched step that the server, the in-process tracker, evaluation and benchmarks all run."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from siamfast_core.devices import select_device
from siamfast_core.errors import SiamFastError
from siamfast_core.options import SessionOptions
from siamfast_core.request import Request
from siamfast_model.runtime.factory import create_runner, select_precision
from siamfast_model.runtime.runner import ModelRunner
from siamfast_model.settings import TrackingSettings
from siamfast_model.structures.tracks import TrackTable
from siamfast_model.tracking.job import NO_LIMIT, Job, Outcome
from siamfast_model.tracking.state.session import SessionState
from siamfast_model.tracking.state.snapshot.serialization import read_snapshot, write_snapshot
from siamfast_model.tracking.step import StageTimer, run_step
from siamfast_model.weights.files import load_weights


class ModelInfo(NamedTuple):
    name: str
    fingerprint: str
    device: str
    precision: str


class Engine:
    """A loaded model. Several threads may call `step` concurrently, on different sessions.

    Args:
        weights: The name of shipped weights, or a path. None selects `siamfast`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        precision: `int8` (CPU only), `fp32`, `fp16` or `bf16`. `auto` selects `int8` on a CPU and
            `fp16` on a GPU.

    Raises:
        InvalidInput: An argument or the weights file is invalid.
        Unavailable: The device is unusable, or the arguments need the extra `[server]`.
    """

    def __init__(
        self, weights: str | Path | None = None, device: str = "auto", precision: str = "auto"
    ) -> None:
        selected_device = select_device(device)
        precision = select_precision(precision, selected_device)
        model = load_weights(weights)
        info = ModelInfo(model.name, model.fingerprint, str(selected_device), precision)
        self._initialize(create_runner(model, selected_device, precision), info, model.settings)

    @classmethod
    def from_runner(cls, runner: ModelRunner, info: ModelInfo, settings: TrackingSettings) -> Self:
        """Create an engine on an existing runner, such as a worker process's remote runner."""
        engine = cls.__new__(cls)
        engine._initialize(runner, info, settings)
        return engine

    def _initialize(self, runner: ModelRunner, info: ModelInfo, settings: TrackingSettings) -> None:
        self.runner, self.info, self.settings = runner, info, settings
        self.stage_seconds = defaultdict[str, float](float)

    def create_session(
        self, options: SessionOptions | None = None, next_id: int = 1, next_frame_id: int = 0
    ) -> SessionState:
        """Create the state of a session with no targets.

        Args:
            options: None selects the defaults.
            next_id: The id of the first target that the session numbers itself.
            next_frame_id: The id of the first frame that is sent without one.

        Returns:
            The state to pass in the session's first `Job`.
        """
        return SessionState(
            options or SessionOptions(),
            TrackTable.zeros(0),
            next_id=max(next_id, 1),
            next_frame_id=next_frame_id,
        )

    def step(self, jobs: Sequence[Job]) -> list[Outcome | SiamFastError]:
        """Run a batch of jobs. The jobs' states are not modified.

        Args:
            jobs: At most one per session.

        Returns:
            Each job's outcome or error, in order. A rejected job does not affect the others.

        Raises:
            MemoryError: The device is out of memory.
        """
        return run_step(self.runner, self.settings, jobs, StageTimer(self.stage_seconds))

    def warm_up(self, target_count: int = 0) -> None:
        """Run every kind of call once, so that no frame has the latency of a first call.

        Args:
            target_count: The number of targets, over all sessions, to reserve device memory for.
        """
        self.runner.warm_up(target_count)
        image = np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)
        request = Request.from_new_targets([[20, 20, 40, 44], [60, 40, 160, 200]])
        [outcome] = self.step([Job(self.create_session(), request, image)])
        assert isinstance(outcome, Outcome)
        self.step([Job(outcome.state, Request(track=True), np.roll(image, 1, 0))])

    def create_snapshot(self, state: SessionState) -> bytes:
        """Serialize a session of this engine, including its templates, for `restore_snapshot`."""
        return write_snapshot(state, self.runner, self.info.fingerprint)

    def restore_snapshot(self, data: bytes, max_targets: int = NO_LIMIT) -> SessionState:
        """Deserialize a session.

        Args:
            data: A snapshot. If other weights wrote it, templates are taken from the next frame.
            max_targets: The largest accepted number of targets.

        Returns:
            The session's state on this engine.

        Raises:
            InvalidInput: `data` is corrupt, or its format version is not supported.
            Overloaded: The snapshot has more than `max_targets` targets.
        """
        return read_snapshot(data, self.runner, self.info.fingerprint, self.settings, max_targets)

    def get_device_memory_bytes(self) -> int:
        """Return the GPU memory that this process has reserved, or 0 on a CPU."""
        return self.runner.get_device_memory_bytes()

    def check_device(self) -> None:
        """Raise `Unavailable` if the device is unusable."""
        self.runner.check_device()
