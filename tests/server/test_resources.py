"""Shared counters, reservations and the memory budget."""

import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from siamfast_core.errors import InvalidInput
from siamfast_server.config import ServerConfig
from siamfast_server.resources.budget import (
    BASE_BYTES,
    CPU_TORCH_BYTES,
    LARGE_MESSAGE_BYTES,
    MemoryBudget,
    ResourceLimits,
    compute_limits,
    get_base_bytes,
    select_worker_count,
)
from siamfast_server.resources.counters import SharedCounters
from siamfast_server.resources.reservation import Reservation
from tests.server.harness import get_real_engine

GIB = 2**30


@pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")
@pytest.mark.parametrize(
    ("device_type", "core_count", "available_gib", "expected"),
    [("cpu", 64, 99, 1), ("cuda", 64, 99, 6), ("cuda", 4, 99, 2), ("cuda", 64, 1, 1)],
)
def test_default_workers_need_a_gpu_cores_and_memory(
    device_type, core_count, available_gib, expected
):
    assert select_worker_count(device_type, core_count, available_gib * GIB) == expected


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 60))))
def test_shared_counter_is_acquired_exactly_while_within_the_limit(acquisitions):
    memory, total = bytearray(3 * SharedCounters.BYTES_PER_PROCESS), 0
    views = [SharedCounters(memory, process_index) for process_index in range(3)]
    for process_index, amount in acquisitions:
        is_within_limit = total + amount <= 100
        assert views[process_index].targets.try_acquire(amount, 100) == is_within_limit
        total += is_within_limit * amount
    assert [(view.targets.total, view.sessions.total) for view in views] == [(total, 0)] * 3


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 80))))
def test_counter_equals_the_sum_of_its_reservations_and_release_is_idempotent(resizes):
    counter, amounts = SharedCounters().queued_bytes, [0, 0, 0]
    reservations = [Reservation(counter) for _ in amounts]
    for index, amount in resizes:
        is_within_limit = sum(amounts) - amounts[index] + amount <= 100
        assert reservations[index].try_resize(amount, 100) == is_within_limit
        amounts[index] = amount if is_within_limit else amounts[index]
        assert counter.total == sum(amounts)
    for reservation in reservations * 2:
        reservation.release()
    assert counter.total == 0


def test_message_is_large_if_its_size_is_unknown_or_high_for_the_session_count():
    budget = MemoryBudget(ServerConfig(), ResourceLimits(1, GIB, GIB, GIB, 10_000, 1))
    assert budget.is_large_message(None) and budget.is_large_message(LARGE_MESSAGE_BYTES)
    Reservation(budget.counters.sessions).resize(10)
    assert (budget.is_large_message(1000), budget.is_large_message(1001)) == (False, True)


def test_base_memory_includes_torch_only_if_it_is_loaded(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert get_base_bytes("cpu") == BASE_BYTES["cpu"] + CPU_TORCH_BYTES
    assert get_base_bytes("cuda") == BASE_BYTES["cuda"]
    monkeypatch.delitem(sys.modules, "torch")
    assert get_base_bytes("cpu") == BASE_BYTES["cpu"]


def test_frame_memory_of_the_runner_is_subtracted_from_the_memory_limit(monkeypatch):
    engine = get_real_engine()
    expected = compute_limits(ServerConfig(max_memory_bytes=3 * GIB), engine)
    monkeypatch.setattr(engine.runner, "estimate_frame_memory_bytes", lambda: 2 * GIB)
    limits = compute_limits(ServerConfig(max_memory_bytes=5 * GIB), engine)
    assert limits == replace(expected, max_memory_bytes=5 * GIB)
    with pytest.raises(InvalidInput, match="--max-memory-bytes must be at least"):
        compute_limits(ServerConfig(max_memory_bytes=2 * GIB), engine)
