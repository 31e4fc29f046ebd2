"""Divide the host memory limit among sessions, queued frames, messages in transit and targets."""

import os
import sys
from dataclasses import dataclass

from siamfast_core.errors import InvalidInput
from siamfast_core.options import MAX_DETECTION_AGE_FRAMES
from siamfast_model import Engine
from siamfast_model.structures.frames import HIGH_RESOLUTION_PIXELS, THUMBNAIL_PIXELS
from siamfast_server.config import ServerConfig
from siamfast_server.resources.cgroups import read_memory_limits
from siamfast_server.resources.counters import SharedCounters

DEFAULT_MEMORY_FRACTION = 0.8
BASE_BYTES = {"cpu": 400 * 2**20, "cuda": 3 * 2**30}
"""The server process: libraries, model, a step's scratch space and the allocator's free lists.
docs/operations.md has the measured CPU figures. The CUDA figures are estimates."""
CPU_TORCH_BYTES = 550 * 2**20
"""Added to the CPU's figure if the process has loaded torch."""
WORKER_BYTES = {"cpu": 300 * 2**20, "cuda": 500 * 2**20}
"""A worker process, which never loads torch. On a GPU it also has a CUDA context for NVDEC."""
MAX_DEFAULT_WORKERS = 6
"""The highest default. 100 streams at 25 fps then use about two thirds of each interpreter."""
MAX_WORKER_MEMORY_FRACTION = 0.4
LARGE_MESSAGE_BYTES = 8 * 2**20
MIN_AVAILABLE_BYTES = 128 * 2**20
FRAME_FRACTION, TARGET_FRACTION, SESSION_FRACTION, TRANSIT_FRACTION = 0.2, 0.15, 0.45, 0.2
COPIES_IN_TRANSIT = 4
"""gRPC's buffer, the Python bytes, the protobuf message, and the field that is read from it."""
_TABLE_BYTES_PER_TARGET = 6000
_POOL_GROWTH_FACTOR = 1.5


def get_host_memory_bytes() -> int:
    """Return the physical memory, or the lowest cgroup limit if that is less."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *read_memory_limits()])


def get_base_bytes(device_type: str) -> int:
    """Return the server process's own memory. Call it after the engine has loaded its backend."""
    uses_cpu_torch = device_type == "cpu" and "torch" in sys.modules
    return BASE_BYTES[device_type] + (CPU_TORCH_BYTES if uses_cpu_torch else 0)


def select_worker_count(device_type: str, core_count: int, available_bytes: int) -> int:
    """On a CPU, inference is the bottleneck. On a GPU, two cores remain for gRPC and the device."""
    if device_type == "cpu" or sys.platform != "linux":
        return 1
    max_by_memory = int(MAX_WORKER_MEMORY_FRACTION * available_bytes / WORKER_BYTES[device_type])
    return max(min(MAX_DEFAULT_WORKERS, core_count - 2, max_by_memory), 1)


@dataclass(frozen=True)
class ResourceLimits:
    """The effective limits. The server process computes them, and sends them to its workers."""

    worker_count: int
    max_memory_bytes: int
    max_session_bytes: int
    max_queued_bytes: int
    max_transit_bytes: int
    """The serialized size of the messages that may be read concurrently."""
    max_total_targets: int


def compute_limits(config: ServerConfig, engine: Engine) -> ResourceLimits:
    """Lower the configured limits to fit in `--max-memory-bytes`.

    Raises:
        InvalidInput: The memory limit is too low for the server's processes.
    """
    runner, device_type = engine.runner, engine.runner.device.type
    max_bytes = config.max_memory_bytes or int(DEFAULT_MEMORY_FRACTION * get_host_memory_bytes())
    available_bytes = max_bytes - get_base_bytes(device_type) - runner.estimate_frame_memory_bytes()
    worker_count = config.workers or select_worker_count(
        device_type, runner.executor.thread_count, available_bytes
    )
    if worker_count > 1:
        available_bytes -= worker_count * WORKER_BYTES[device_type]
    if available_bytes < MIN_AVAILABLE_BYTES:
        min_bytes = max_bytes - available_bytes + MIN_AVAILABLE_BYTES
        condition = f" for {worker_count} workers (--workers)" if worker_count > 1 else ""
        raise InvalidInput(
            f"--max-memory-bytes must be at least {min_bytes}{condition}, got {max_bytes}"
        )
    template_bytes = 2 * runner.config.template_size if device_type == "cpu" else 0
    templates_per_target = (config.retained_state_count + 2) * _POOL_GROWTH_FACTOR
    target_bytes = _TABLE_BYTES_PER_TARGET + templates_per_target * template_bytes
    return ResourceLimits(
        worker_count=worker_count,
        max_memory_bytes=max_bytes,
        max_session_bytes=int(SESSION_FRACTION * available_bytes),
        max_queued_bytes=min(config.max_queued_bytes, int(FRAME_FRACTION * available_bytes)),
        max_transit_bytes=int(TRANSIT_FRACTION * available_bytes) // COPIES_IN_TRANSIT,
        max_total_targets=min(
            config.max_total_targets, int(TARGET_FRACTION * available_bytes / target_bytes)
        ),
    )


class MemoryBudget:
    """The limits, and the current usage by all processes."""

    def __init__(self, config: ServerConfig, limits: ResourceLimits) -> None:
        self.limits = limits
        self.counters = SharedCounters()
        """With workers, replaced by counters in shared memory before any reservation exists."""
        self._config = config

    def is_large_message(self, message_bytes: int | None) -> bool:
        """Return whether reading a message requires a permit. None means an unknown size."""
        return (
            message_bytes is None
            or message_bytes >= LARGE_MESSAGE_BYTES
            or message_bytes * self.counters.sessions.total > self.limits.max_transit_bytes
        )

    @property
    def max_concurrent_large_reads(self) -> int:
        return max(self.limits.max_transit_bytes // self._config.max_message_bytes, 1)

    def estimate_history_bytes(self, drop_late: bool, high_resolution_count: int = 0) -> int:
        """Return the peak size of a session's past frames. Live mode also holds skipped frames."""
        state_count = self._config.retained_state_count
        pixel_count = (MAX_DETECTION_AGE_FRAMES + 1 + 2 * state_count) * THUMBNAIL_PIXELS
        if high_resolution_count:
            pixel_count += (high_resolution_count + 1 + state_count) * HIGH_RESOLUTION_PIXELS
        return 3 * pixel_count * (2 if drop_late else 1)

    def has_session_capacity(self, drop_late: bool) -> bool:
        """Return whether one more session is within both the session and the memory limit."""
        session_bytes = self.counters.session_bytes.total + self.estimate_history_bytes(drop_late)
        return (
            self.counters.sessions.total < self._config.max_sessions
            and session_bytes <= self.limits.max_session_bytes
        )

    def get_target_capacity(self, current_target_count: int = 0) -> int:
        """Return the number of targets to which a session may grow."""
        free_count = max(self.limits.max_total_targets - self.counters.claimed_targets.total, 0)
        return min(self._config.max_targets, current_target_count + free_count)

    def describe_memory_limit(self) -> str:
        return f"the memory limit of {self.limits.max_memory_bytes} bytes (--max-memory-bytes)"

    def describe_limit(self, setting_name: str) -> str:
        """Name the setting's flag, or `--max-memory-bytes` if that has lowered its value."""
        value = getattr(self.limits, setting_name)
        if value == getattr(self._config, setting_name):
            return self._config.describe_limit(setting_name)
        return f"the limit of {value} that follows from {self.describe_memory_limit()}"
