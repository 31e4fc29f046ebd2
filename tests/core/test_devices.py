"""Device selection, with a mock CUDA driver."""

import ctypes
import sys
import warnings
from unittest.mock import MagicMock

import pytest
import torch

from siamfast_core import cuda_driver
from siamfast_core.devices import CPU, Device, select_device
from siamfast_core.errors import InvalidInput, Unavailable


@pytest.fixture
def driver(monkeypatch):
    """A driver with a GPU."""
    driver = MagicMock(**{"cuInit.return_value": 0})
    monkeypatch.setattr(cuda_driver, "_load_driver", lambda: driver)
    return driver


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:01", "CPU", ""])
def test_invalid_name_is_rejected(name):
    with pytest.raises(InvalidInput, match="device must be"):
        select_device(name)


def test_auto_without_a_visible_gpu_selects_the_cpu_silently(driver, monkeypatch, caplog):
    driver.cuInit.return_value = 100  # CUDA_ERROR_NO_DEVICE
    monkeypatch.setitem(sys.modules, "torch", None)
    assert (select_device("auto"), caplog.text) == (CPU, "")


@pytest.mark.parametrize("has_driver_library", [True, False])
def test_auto_with_a_gpu_and_no_torch_logs_a_warning(
    driver, monkeypatch, caplog, tmp_path, has_driver_library
):
    if not has_driver_library:
        driver.cuInit.side_effect = OSError
        monkeypatch.setattr(cuda_driver, "_CONTROL_DEVICE_PATH", tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert select_device("auto") == CPU
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert "NVIDIA GPU" in record.message and "[server]" in record.message


def test_auto_with_a_gpu_and_a_cpu_build_of_torch_logs_a_warning(driver, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert select_device("auto") == CPU
    assert "no CUDA support" in caplog.text


def test_auto_raises_if_cuda_fails_to_initialize(driver, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "is_available", lambda: warnings.warn("old driver", stacklevel=1)
    )
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(Unavailable, match=r"cuda:0.*old driver"):
        select_device("auto")


def test_usable_gpus_are_selected_by_index(driver, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (7, 5), (7, 0)].__getitem__)
    assert [select_device("auto"), select_device("cuda:1")] == [Device("cuda"), Device("cuda", 1)]
    for name, message in [("cuda:2", "compute capability 7.0"), ("cuda:3", "3 GPUs are visible")]:
        with pytest.raises(Unavailable, match=message):
            select_device(name)


@pytest.mark.cuda
def test_bound_context_is_the_one_that_torch_uses():
    def get_current_context():
        cuda_driver._call_driver("cuCtxGetCurrent", ctypes.byref(context := ctypes.c_void_p()))
        return context.value

    assert select_device("auto") == Device("cuda")
    torch.ones(1, device="cuda:0").add(1).item()
    expected = get_current_context()
    cuda_driver._call_driver("cuCtxSetCurrent", None)
    cuda_driver.bind_primary_context(0)
    assert get_current_context() == expected is not None
