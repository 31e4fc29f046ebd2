"""Device selection for the tracker, the detector and training."""

import logging
import re
import warnings
from dataclasses import dataclass
from typing import Literal

from siamfast_core.cuda_driver import has_nvidia_gpu
from siamfast_core.errors import InvalidInput, Unavailable
from siamfast_core.extras import require_server_extra

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Device:
    """`str(device)` is accepted by `torch.device`."""

    type: Literal["cpu", "cuda"]
    index: int = 0

    def __str__(self) -> str:
        return "cpu" if self.type == "cpu" else f"cuda:{self.index}"


CPU = Device("cpu")


def select_device(name: str) -> Device:
    """Resolve a device name. torch is imported only if a GPU is requested or present.

    Args:
        name: `auto`, `cpu`, `cuda` or `cuda:N`. `auto` selects the first GPU, or the CPU if there
            is none. If torch is missing or cannot see the GPU, `auto` logs a warning and selects
            the CPU.

    Raises:
        InvalidInput: `name` has none of these forms.
        Unavailable: The requested GPU is unusable, or CUDA fails to initialize under `auto`.
    """
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", name):
        raise InvalidInput(f"device must be auto, cpu, cuda or cuda:N, got {name!r}")
    if name == "cpu" or (name == "auto" and not has_nvidia_gpu()):
        return CPU
    device = Device("cuda", int(name.partition(":")[2] or 0))
    try:
        with require_server_extra(f"device {device}"):
            gpu_count, initialization_error = _count_gpus()
    except Unavailable as error:
        if name != "auto":
            raise
        return _fall_back_to_cpu(str(error))
    if (problem := _find_gpu_problem(device.index, gpu_count, initialization_error)) is None:
        return device
    if name == "auto" and not gpu_count and not initialization_error:
        return _fall_back_to_cpu(problem)
    raise Unavailable(f"cannot use device {device}: {problem}. --device cpu needs no GPU")


def _fall_back_to_cpu(reason: str) -> Device:
    log.warning("running on the CPU although this machine has an NVIDIA GPU: %s", reason)
    return CPU


def _count_gpus() -> tuple[int, str | None]:
    """Return torch's GPU count, and the reason if CUDA failed to initialize."""
    import torch

    # torch reports an initialization failure, such as an outdated driver, only as a warning.
    with warnings.catch_warnings(record=True, action="always") as records:
        gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return gpu_count, str(records[0].message).partition(" (Triggered")[0] if records else None


def _find_gpu_problem(index: int, gpu_count: int, initialization_error: str | None) -> str | None:
    import torch

    build = f"the installed torch is built for CUDA {torch.version.cuda}"
    if not torch.version.cuda:
        return "the installed torch has no CUDA support"
    if not gpu_count and initialization_error:
        return f"{build}, and reports: {initialization_error.rstrip('.')}"
    if index >= gpu_count:
        return f"{gpu_count} GPUs are visible"
    major, minor = torch.cuda.get_device_capability(index)
    capabilities = [int(re.sub(r"\D", "", arch)) for arch in torch.cuda.get_arch_list()]
    if capabilities and 10 * major + minor < min(capabilities):
        return (
            f"the {torch.cuda.get_device_name(index)} has compute capability {major}.{minor}, but "
            f"{build} and needs {min(capabilities) / 10}: install a build for an older CUDA"
        )
    return None
