"""Loads a model's int8 graphs from the package or the user's cache, or compiles them."""

import logging
from contextlib import suppress
from importlib.metadata import version

from platformdirs import user_cache_path

from siamfast_core.errors import InvalidInput
from siamfast_core.extras import require_server_extra
from siamfast_core.outputs import atomic_write
from siamfast_model.modeling.architectures.fpn.config import FpnConfig
from siamfast_model.weights.files import (
    SHIPPED_DIRECTORY,
    ModelWeights,
    list_shipped_weights,
    load_weights,
)

log = logging.getLogger(__name__)


def load_graphs(weights: ModelWeights) -> list[bytes]:
    """Return the serialized graphs, in the order of `list_file_names`.

    Raises:
        Unavailable: They need compiling, and torch is not installed.
    """
    file_names = list_file_names(weights)
    cache_directory = user_cache_path("siamfast", appauthor=False, version=version("siamfast"))
    for directory in (SHIPPED_DIRECTORY, cache_directory):
        with suppress(OSError):
            return [(directory / file_name).read_bytes() for file_name in file_names]
    graphs = _compile_graphs(weights)
    for file_name, graph in zip(file_names, graphs, strict=True):
        # If the cache is not writable, the next start compiles again.
        with (
            suppress(InvalidInput, OSError),
            atomic_write(cache_directory / file_name) as temporary_path,
        ):
            temporary_path.write_bytes(graph)
    return graphs


def compile_shipped_graphs() -> None:
    """Replace the graphs in the package, after a change to the shipped weights or to a network."""
    graphs: dict[str, bytes] = {}
    for weights in map(load_weights, list_shipped_weights()):
        graphs.update(zip(list_file_names(weights), _compile_graphs(weights), strict=True))
    for path in SHIPPED_DIRECTORY.glob("*.onnx"):
        path.unlink()
    for file_name, graph in graphs.items():
        (SHIPPED_DIRECTORY / file_name).write_bytes(graph)


def list_file_names(weights: ModelWeights) -> list[str]:
    """A tile model has one graph. The whole-frame model has one per stage."""
    suffixes = ("-backbone", "-heads") if isinstance(weights.config, FpnConfig) else ("",)
    return [f"{weights.fingerprint}{suffix}.onnx" for suffix in suffixes]


def _compile_graphs(weights: ModelWeights) -> list[bytes]:
    with require_server_extra(f"compiling the weights {weights.name} for the CPU"):
        from siamfast_model.runtime.backends.onnx.export import (
            export_graph,
            list_graph_sources,
            quantize_graph,
        )

        network = weights.load_network()
        log.warning(
            "compiling the weights %s for the CPU, which takes up to a minute", weights.name
        )
        return [
            quantize_graph(export_graph(source), source).SerializeToString()
            for source in list_graph_sources(network)
        ]


if __name__ == "__main__":
    compile_shipped_graphs()
