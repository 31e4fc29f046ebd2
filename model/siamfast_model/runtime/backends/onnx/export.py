"""Exports a network's steps to ONNX, and statically quantizes their convolutions to int8."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import nn

from siamfast_model.modeling.architectures.fpn.config import FpnConfig
from siamfast_model.modeling.architectures.fpn.step import BackboneStep, HeadStep
from siamfast_model.modeling.network import SiameseNetwork
from siamfast_model.modeling.step import TileStep
from siamfast_model.runtime.backends.onnx.onnx_runtime import onnxruntime
from siamfast_model.runtime.backends.torch.sample_inputs import (
    generate_frame_sample,
    generate_sample_inputs,
)

quantization = import_module(".quantization", onnxruntime.__name__)
CALIBRATION_TILE_COUNT = 96
CALIBRATION_BATCH_SIZE = 8
_INTERMEDIATE_OPERATORS = ("Add", "Relu", "MaxPool", "DepthToSpace")
"""Quantized only if all inputs come from quantized nodes, since boxes need more than 8 bits."""


type GraphInputs = dict[str, np.ndarray]


class GraphSource(NamedTuple):
    """A module, and the inputs on which it is traced and calibrated."""

    module: nn.Module
    calibration_batches: list[GraphInputs]
    example_inputs: GraphInputs
    dynamic_axes: tuple[tuple[int, ...], ...]
    """For each input."""
    output_names: tuple[str, ...] = ("predictions", "updated_templates")
    intermediate_operators: tuple[str, ...] = _INTERMEDIATE_OPERATORS


class _CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[name-defined]
    def __init__(self, batches: list[GraphInputs]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> GraphInputs | None:
        return next(self._batches, None)


def list_graph_sources(network: SiameseNetwork) -> list[GraphSource]:
    """Return a tile model's step, or the whole-frame model's backbone and heads."""
    if isinstance(network.config, FpnConfig):
        return _list_frame_graph_sources(network)
    arrays = generate_sample_inputs(network, CALIBRATION_TILE_COUNT)._asdict()
    size = CALIBRATION_BATCH_SIZE
    batches = [
        {name: array[start : start + size] for name, array in arrays.items()}
        for start in range(0, CALIBRATION_TILE_COUNT, size)
    ]
    example_inputs = generate_sample_inputs(network, 3)._asdict()
    return [GraphSource(TileStep(network), batches, example_inputs, ((0,),) * 3)]


def _list_frame_graph_sources(network: SiameseNetwork) -> list[GraphSource]:
    samples = [
        generate_frame_sample(network, CALIBRATION_BATCH_SIZE, seed)
        for seed in range(CALIBRATION_TILE_COUNT // CALIBRATION_BATCH_SIZE)
    ]
    frame_batches = [{"frames": frames} for frames, _ in samples]
    head_batches = [head_inputs._asdict() for _, head_inputs in samples]
    return [
        GraphSource(
            BackboneStep(network),
            frame_batches,
            frame_batches[0],
            ((1, 2),),
            ("table",),
            (*_INTERMEDIATE_OPERATORS, "Resize"),
        ),
        GraphSource(HeadStep(network), head_batches, head_batches[0], ((0,),) * 3),
    ]


def export_graph(source: GraphSource) -> onnx.ModelProto:
    """Return the fp32 graph."""
    with _suppress_warnings():
        program = torch.onnx.export(
            source.module.eval(),
            tuple(map(torch.from_numpy, source.example_inputs.values())),
            input_names=list(source.example_inputs),
            output_names=source.output_names,
            dynamic_shapes=tuple(
                dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in source.dynamic_axes
            ),
            opset_version=20,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    # The exporter's metadata contains stack traces with local file paths.
    graph = model.graph
    values = (*graph.value_info, *graph.input, *graph.output, *graph.initializer)
    for element in (graph, *graph.node, *values):
        element.ClearField("metadata_props")
    return model


def quantize_graph(model: onnx.ModelProto, source: GraphSource) -> onnx.ModelProto:
    node_names, quantized_outputs = [], set[str]()
    for node in model.graph.node:
        # The other inputs of Resize are sizes.
        inputs = node.input[:1] if node.op_type == "Resize" else node.input
        if node.op_type == "Conv" or (
            node.op_type in source.intermediate_operators and quantized_outputs.issuperset(inputs)
        ):
            node_names.append(node.name)
            quantized_outputs.update(node.output)
    with tempfile.TemporaryDirectory() as directory, _suppress_warnings():
        input_path, output_path = Path(directory, "fp32.onnx"), Path(directory, "int8.onnx")
        onnx.save(model, input_path)
        quantization.quantize_static(
            input_path,
            output_path,
            _CalibrationReader(source.calibration_batches),
            op_types_to_quantize=["Conv", *source.intermediate_operators],
            nodes_to_quantize=node_names,
            per_channel=True,
            # Weights have 7 bits, because 8 saturate on AVX2 without VNNI.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            extra_options={"CalibMovingAverage": True, "CalibMovingAverageConstant": 0.1},
        )
        return onnx.load(output_path)


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """The exporter and the quantizer emit warnings that users cannot act on."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
