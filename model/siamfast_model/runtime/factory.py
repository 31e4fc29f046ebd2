"""The selection of a precision and a runner. Backends are imported on demand."""

from siamfast_core.devices import Device
from siamfast_core.errors import InvalidInput
from siamfast_core.extras import require_server_extra
from siamfast_model.modeling.architectures.fpn.config import FpnConfig
from siamfast_model.runtime.ipc.client import RemoteFrameRunner, RemoteTileRunner
from siamfast_model.runtime.ipc.protocol import RunnerEndpoint
from siamfast_model.runtime.runner import ModelRunner
from siamfast_model.weights.files import ModelWeights

PRECISIONS = ("int8", "fp32", "fp16", "bf16")


def select_precision(name: str, device: Device) -> str:
    """Resolve `auto`. Raises InvalidInput if `name` is unknown or `device` does not support it."""
    if name == "auto":
        return "fp16" if device.type == "cuda" else "int8"
    if name not in PRECISIONS:
        raise InvalidInput(f"precision must be auto, {', '.join(PRECISIONS)}, got {name!r}")
    if name == "int8" and device.type != "cpu":
        raise InvalidInput(f"precision int8 needs device cpu, got {device}: on a GPU, use fp16")
    return name


def create_runner(weights: ModelWeights, device: Device, precision: str) -> ModelRunner:
    """Return the runner of the process that owns the device.

    Raises:
        InvalidInput: The tensors of `weights` do not match its architecture.
        Unavailable: The runner needs a package that is not installed.
    """
    if precision == "int8":
        from siamfast_model.runtime.backends.onnx.frame_runner import OnnxFrameRunner
        from siamfast_model.runtime.backends.onnx.graph_cache import load_graphs
        from siamfast_model.runtime.backends.onnx.runner import OnnxRunner

        if isinstance(weights.config, FpnConfig):
            return OnnxFrameRunner(weights.config, *load_graphs(weights))
        return OnnxRunner(weights.config, *load_graphs(weights))
    with require_server_extra(f"precision {precision}"):
        from siamfast_model.runtime.backends.cuda_graph import CudaGraphFrameRunner, CudaGraphRunner
        from siamfast_model.runtime.backends.torch.frame_runner import TorchFrameRunner
        from siamfast_model.runtime.backends.torch.runner import TorchRunner
    network, is_cuda = weights.load_network(), device.type == "cuda"
    if isinstance(weights.config, FpnConfig):
        return (CudaGraphFrameRunner if is_cuda else TorchFrameRunner)(network, device, precision)
    return (CudaGraphRunner if is_cuda else TorchRunner)(network, device, precision)


def create_remote_runner(endpoint: RunnerEndpoint) -> ModelRunner:
    """Return the runner of a process that uses another process's device. It imports no torch."""
    if isinstance(endpoint.config, FpnConfig):
        return RemoteFrameRunner(endpoint)
    return RemoteTileRunner(endpoint)
