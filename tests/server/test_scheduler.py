"""Weighted fair queuing, without a server."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from siamfast_model.modeling.architectures.pixelwise.config import PixelwiseConfig
from siamfast_server.scheduling.scheduler import Scheduler

MAX_PIXELS, MAX_REGIONS = 100, 10
SIZE = st.tuples(st.integers(0, 150), st.integers(0, 15))
"""A request's pixel count and region count."""
UNBATCHABLE_SIZE = st.tuples(st.integers(0, 150), st.integers(MAX_REGIONS + 1, 15))


def create_scheduler():
    return Scheduler(MAX_PIXELS, MAX_REGIONS, PixelwiseConfig().compute_step_cost)


def simulate_steps(sizes, step_count):
    """Return the indices of each session's steps. Every session always has a request ready."""
    scheduler, steps_by_session = create_scheduler(), [[] for _ in sizes]
    batch = range(len(sizes))
    for step_index in range(step_count):
        for session in batch:
            scheduler.enqueue_session(session, *sizes[session])
        batch = scheduler.pop_batch()
        for session in batch:
            steps_by_session[session].append(step_index)
    return steps_by_session


def test_single_session_is_in_every_step():
    assert simulate_steps([(1, 1)], step_count=4) == [[0, 1, 2, 3]]


@given(st.lists(UNBATCHABLE_SIZE, min_size=2, max_size=5), st.lists(SIZE, max_size=15))
def test_unbatchable_sessions_get_equal_service_and_no_session_starves(heavy_sizes, other_sizes):
    steps_by_session = simulate_steps(heavy_sizes + other_sizes, step_count=400)
    costs = [1 + region_count for _, region_count in heavy_sizes]
    service = [len(steps) * cost for steps, cost in zip(steps_by_session, costs, strict=False)]
    assert all(steps_by_session)
    assert max(service) - min(service) <= max(costs)


def test_step_counts_are_inversely_proportional_to_cost():
    steps_by_session = simulate_steps([(1, 11), (1, 23), (1, 47)], step_count=700)
    assert [len(steps) for steps in steps_by_session] == [400, 200, 100]


@given(st.integers(1, 40))
def test_light_session_waits_for_at_most_one_heavy_request(heavy_count):
    *_, light_steps = simulate_steps([(1, 2000)] * heavy_count + [(1, 2)], step_count=100)
    assert max(after - before for before, after in pairwise([-1, *light_steps])) <= 2


@given(st.lists(SIZE, min_size=1, max_size=20))
def test_batches_contain_each_session_once_and_are_within_the_limits(sizes):
    scheduler, scheduled_sessions = create_scheduler(), []
    for session, size in enumerate(sizes):
        scheduler.enqueue_session(session, *size)
    while batch := scheduler.pop_batch():
        scheduled_sessions += batch
        pixel_count, region_count = map(sum, zip(*(sizes[key] for key in batch), strict=True))
        assert len(batch) == 1 or (pixel_count <= MAX_PIXELS and region_count <= MAX_REGIONS)
    assert sorted(scheduled_sessions) == list(range(len(sizes)))


def test_session_keeps_its_position_until_it_is_dequeued():
    scheduler = create_scheduler()
    for session in "abca":
        scheduler.enqueue_session(session, 1, 1)
    scheduler.dequeue_session("b")
    assert scheduler.pop_batch() == ["a", "c"]
