"""Autocast contexts."""

import torch
from torch import Tensor


def enable_mixed_precision(device: torch.device) -> torch.autocast:
    """Autocast to bf16 if `device` supports it natively. Emulated bf16 is slower than fp32."""
    is_native = device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=is_native)


def disable_autocast(tensor: Tensor) -> torch.autocast:
    """Disable autocast for the device type of `tensor`."""
    return torch.autocast("cuda" if tensor.is_cuda else "cpu", enabled=False)
