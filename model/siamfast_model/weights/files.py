"""Weights files: fp16 safetensors whose header holds the architecture and the tracking settings."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from siamfast_core.errors import InvalidInput
from siamfast_core.outputs import atomic_write
from siamfast_model.modeling.config import ArchitectureConfig
from siamfast_model.modeling.registry import get_network_class, parse_config, serialize_config
from siamfast_model.settings import TrackingSettings, parse_dataclass
from siamfast_model.weights.migration import FORMAT_VERSION, migrate_weights

if TYPE_CHECKING:
    from siamfast_model.modeling.network import SiameseNetwork

HEADER_KEY = "siamfast"
SHIPPED_DIRECTORY = Path(__file__).parent
DEFAULT_WEIGHTS = "siamfast"


@dataclass(frozen=True, eq=False)
class ModelWeights:
    """The contents of a weights file, migrated to the current format version."""

    path: Path
    fingerprint: str
    """A hash of the file as stored. It identifies the model in snapshots and compiled graphs."""
    config: ArchitectureConfig
    settings: TrackingSettings
    tensors: dict[str, np.ndarray]

    @property
    def name(self) -> str:
        return self.path.stem

    def load_network(self) -> "SiameseNetwork":
        """Return a new frozen fp32 network on the CPU. This imports torch.

        Raises:
            InvalidInput: The tensors do not match the architecture.
        """
        try:
            return get_network_class(self.config).from_tensors(self.config, self.tensors)
        except RuntimeError as error:
            raise InvalidInput(f"cannot load the weights {self.path}: {error}") from None


def save_weights(path: Path, network: "SiameseNetwork", settings: TrackingSettings) -> None:
    """Atomically write `network` and `settings` to `path` in the current format version."""
    header = {
        "version": FORMAT_VERSION,
        "architecture": serialize_config(network.config),
        "tracking": asdict(settings),
    }
    data = save(network.export_tensors(), {HEADER_KEY: json.dumps(header)})
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(data)


def list_shipped_weights() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED_DIRECTORY.glob("*.safetensors"))}


def load_weights(weights: str | Path | None = None) -> ModelWeights:
    """Read a weights file without importing torch.

    Args:
        weights: The name of shipped weights, or a path. None selects `DEFAULT_WEIGHTS`.

    Raises:
        InvalidInput: The file is missing, corrupt or of an unsupported format version.
    """
    shipped = list_shipped_weights()
    weights = DEFAULT_WEIGHTS if weights is None else weights
    path = shipped.get(str(weights), Path(weights))
    if not path.is_file():
        raise InvalidInput(f"no weights file at {path}; shipped weights: {', '.join(shipped)}")
    try:
        with safe_open(path, "numpy") as file:
            if HEADER_KEY not in (file.metadata() or {}):
                raise ValueError(f"not a SiamFAST weights file (no metadata key {HEADER_KEY!r})")
            header = json.loads(file.metadata()[HEADER_KEY])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        header, tensors = migrate_weights(header, tensors)
        for name, tensor in tensors.items():
            if not np.isfinite(tensor).all():
                raise ValueError(f"tensor {name!r} has values that are not finite")
        config = parse_config(header["architecture"])
        settings = parse_dataclass(TrackingSettings, header["tracking"])
        fingerprint = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    except (OSError, SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InvalidInput(f"cannot load the weights {path}: {error}") from None
    return ModelWeights(path, fingerprint, config, settings, tensors)
