"""The few calls of the CUDA driver API that processes without torch need."""

import ctypes
import os
import sys
from functools import cache

_LIBRARY_NAME = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CONTROL_DEVICE_PATH = "/dev/nvidiactl"
_CUDA_ERROR_STUB_LIBRARY, _CUDA_ERROR_NO_DEVICE = 34, 100


def has_nvidia_gpu() -> bool:
    """Return whether an NVIDIA GPU is visible to this process, even if it is unusable."""
    try:
        status = _load_driver().cuInit(0)
    except OSError:
        return os.path.exists(_CONTROL_DEVICE_PATH)
    return status not in (_CUDA_ERROR_STUB_LIBRARY, _CUDA_ERROR_NO_DEVICE)


def bind_primary_context(device_index: int) -> None:
    """Make the device's primary context, which torch also uses, current on the calling thread.

    Raises:
        OSError: The driver is not installed, or one of its calls failed.
    """
    _call_driver("cuCtxSetCurrent", _retain_primary_context(device_index))


@cache
def _retain_primary_context(device_index: int) -> ctypes.c_void_p:
    """The context is never released, so it is created once per process."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call_driver("cuInit", 0)
    _call_driver("cuDeviceGet", ctypes.byref(device), device_index)
    _call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def _call_driver(function_name: str, *arguments: object) -> None:
    if status := _load_driver()[function_name](*arguments):
        raise OSError(f"{function_name} failed with CUresult {status}")


@cache
def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL(_LIBRARY_NAME)
