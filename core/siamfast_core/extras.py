"""Errors for features whose optional dependencies are not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from siamfast_core.errors import Unavailable

INSTALL_SERVER_EXTRA = 'in a checkout of SiamFAST, run pip install ".[server]"'
_SERVER_EXTRA_MODULES = ("onnx", "onnxscript", "torch")


@contextmanager
def require_server_extra(feature: str) -> Iterator[None]:
    """Convert a failed import of a package of the extra `[server]` to `Unavailable`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _SERVER_EXTRA_MODULES:
            raise
        raise Unavailable(
            f"{feature} needs {error.name}, which is not installed: {INSTALL_SERVER_EXTRA}"
        ) from None
