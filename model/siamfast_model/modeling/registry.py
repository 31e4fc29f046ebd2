"""Maps architecture names to their config and network classes."""

import pkgutil
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

from siamfast_model.modeling.architectures.fpn.config import FpnConfig
from siamfast_model.modeling.architectures.pixelwise.config import PixelwiseConfig
from siamfast_model.modeling.architectures.roi.config import CorrelationConfig, RpnConfig
from siamfast_model.modeling.config import ArchitectureConfig
from siamfast_model.settings import parse_dataclass

if TYPE_CHECKING:
    from siamfast_model.modeling.network import SiameseNetwork


class Architecture(NamedTuple):
    config_class: type[ArchitectureConfig]
    network_path: str
    """`module:class` below `architectures`. It is imported on first use, since it needs torch."""


ARCHITECTURES = {
    "pixelwise": Architecture(PixelwiseConfig, "pixelwise.network:PixelwiseNetwork"),
    "fpn": Architecture(FpnConfig, "fpn.network:FpnNetwork"),
    "rpn": Architecture(RpnConfig, "roi.network:RpnNetwork"),
    "correlation": Architecture(CorrelationConfig, "roi.network:CorrelationNetwork"),
}


def get_architecture_name(config: ArchitectureConfig) -> str:
    return {entry.config_class: name for name, entry in ARCHITECTURES.items()}[type(config)]


def serialize_config(config: ArchitectureConfig) -> dict[str, Any]:
    """Return the table that weights files and checkpoints store: `name` and the config's fields."""
    return {"name": get_architecture_name(config)} | asdict(config)


def parse_config(table: dict[str, Any]) -> ArchitectureConfig:
    """The inverse of `serialize_config`. Missing fields take their defaults.

    Raises:
        ValueError: `name` is not registered, or a field is unknown or out of range.
    """
    fields = dict(table)
    if (name := fields.pop("name", None)) not in ARCHITECTURES:
        raise ValueError(f"architecture must be one of {', '.join(ARCHITECTURES)}, got {name!r}")
    return parse_dataclass(ARCHITECTURES[name].config_class, fields)


def get_network_class(config: ArchitectureConfig) -> type["SiameseNetwork"]:
    network_path = ARCHITECTURES[get_architecture_name(config)].network_path
    return pkgutil.resolve_name(f"siamfast_model.modeling.architectures.{network_path}")


def build_network(config: ArchitectureConfig) -> "SiameseNetwork":
    """Return a randomly initialized fp32 network on the CPU."""
    return get_network_class(config)(config)
