"""The session protocol against simulated replicas."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from siamfast_client import Overloaded, SessionLost, Unavailable
from siamfast_client.protocol.replay_log import MAX_REQUESTS_SINCE_SNAPSHOT
from siamfast_client.protocol.state_machine import StreamState
from tests.client.simulation import Simulation


def toggle_reachability(simulation):
    simulation.replica.is_reachable = not simulation.replica.is_reachable


EVENTS = {
    "submit": Simulation.submit_call,
    "submit invalid": lambda simulation: simulation.submit_call(is_valid=False),
    "open": Simulation.open_stream,
    "request": Simulation.deliver_request,
    "response": Simulation.deliver_response,
    "break": Simulation.break_stream,
    "crash": Simulation.crash_replica,
    "drain": Simulation.drain_replica,
    "timeout": Simulation.expire_timeout,
    "partition": toggle_reachability,
}
WEIGHTED_EVENT_NAMES = [*EVENTS, *4 * ["submit", "open"], *8 * ["request", "response"]]


def open_session(call_count=1, **options):
    simulation = Simulation(**options)
    for _ in range(call_count):
        simulation.complete_call()
    return simulation


@settings(max_examples=300)
@given(st.integers(1, 3), st.randoms(use_true_random=True))
def test_calls_apply_once_and_in_order_under_any_failure_sequence(replica_count, rng):
    simulation = open_session(replica_count=replica_count)
    for name in rng.choices(WEIGHTED_EVENT_NAMES, k=200):
        EVENTS[name](simulation)
    for replica in simulation.replicas:
        replica.is_reachable = True
    assert not isinstance(simulation.complete_call(), Exception)
    assert list(simulation.outcomes) == list(range(simulation.call_count))
    expected_frame_ids = []
    for call, outcome in simulation.outcomes.items():
        if isinstance(outcome, Exception):
            assert isinstance(outcome, Unavailable) and "within 3 s" in str(outcome)
            continue
        if not outcome.HasField("error"):
            expected_frame_ids.append(call)
        assert outcome.targets.ids == expected_frame_ids


def test_broken_stream_reattaches_and_rolls_back_the_lost_response():
    simulation = open_session()
    session_id = simulation.machine.session_id
    simulation.submit_call()
    simulation.deliver_request()
    simulation.break_stream()
    assert simulation.complete_call().targets.ids == [0, 1, 2]
    assert simulation.machine.session_id == session_id


def test_rebuild_sends_the_snapshot_and_then_one_request_at_a_time():
    simulation = open_session(call_count=6)
    session_id = simulation.machine.session_id
    simulation.crash_replica()
    simulation.submit_call()
    for step in ("open", "request", "response", "open"):
        EVENTS[step](simulation)
    sent_requests = []
    while simulation.machine.state is StreamState.RESTORING:
        [request] = simulation.requests
        sent_requests.append(request)
        simulation.deliver_request()
        simulation.deliver_response()
    assert sent_requests[0].new_session.snapshot == b"[0, 1, 2, 3]"
    assert [request.frame_id for request in [*sent_requests[1:], *simulation.requests]] == [4, 5, 6]
    assert simulation.machine.session_id != session_id


def test_handoff_snapshot_replaces_the_replay_log_and_skips_reattachment():
    simulation = open_session(call_count=6)
    simulation.drain_replica()
    simulation.run_until_idle()
    simulation.submit_call()
    simulation.open_stream()
    assert simulation.requests[0].new_session.snapshot == b"[0, 1, 2, 3, 4, 5]"
    assert simulation.complete_call().targets.ids == list(range(8))


def test_timeout_fails_all_pending_calls_and_discards_their_effects():
    simulation = open_session()
    calls = [simulation.submit_call(), simulation.submit_call()]
    simulation.deliver_request()
    simulation.expire_timeout()
    assert [type(simulation.outcomes[call]) for call in calls] == [Unavailable] * 2
    assert simulation.complete_call().targets.ids == [0, 3]


@pytest.mark.parametrize("event", ["break", "timeout"])
def test_failure_ends_a_session_that_is_not_resumable(event):
    simulation = open_session(resumable=False)
    call = simulation.submit_call()
    EVENTS[event](simulation)
    assert isinstance(simulation.outcomes[call], Unavailable)
    with pytest.raises(Unavailable):
        simulation.submit_call()


def test_takeover_ends_the_session_without_closing_it_on_the_server():
    simulation = open_session()
    simulation.responses.append(SessionLost("another stream took over"))
    assert isinstance(simulation.complete_call(), SessionLost)
    assert not simulation.machine.can_reattach


def test_overloaded_replica_is_reported_in_preference_to_an_unreachable_one():
    simulation = Simulation(replica_count=2)
    simulation.replicas[0].is_full, simulation.replicas[1].is_reachable = True, False
    assert isinstance(simulation.complete_call(), Overloaded)
    assert simulation.backoff_delays_s == []


def test_opening_backs_off_until_the_connect_timeout():
    simulation = Simulation()
    simulation.replicas[0].is_reachable = False
    call = simulation.submit_call()
    while len(simulation.backoff_delays_s) < 7:
        for step in ("open", "request", "response"):
            EVENTS[step](simulation)
    simulation.connect_timeout_expired = True
    simulation.run_until_idle()
    assert simulation.backoff_delays_s == [0.02, 0.04, 0.08, 0.16, 0.32, 0.5, 0.5]
    assert str(simulation.outcomes[call]) == "connection refused"


@pytest.mark.parametrize(
    ("attribute", "value", "call_count", "expected_message"),
    [
        ("max_message_bytes", 260, 4, "--max-message-bytes"),
        ("snapshot_interval", 10**6, MAX_REQUESTS_SINCE_SNAPSHOT + 1, "no snapshot"),
    ],
)
def test_incomplete_replay_log_allows_only_reattachment(
    attribute, value, call_count, expected_message
):
    simulation = Simulation()
    setattr(simulation.replicas[0], attribute, value)
    for _ in range(call_count):
        simulation.complete_call()
    simulation.break_stream()
    assert simulation.complete_call().targets.ids == list(range(call_count + 1))
    simulation.crash_replica()
    error = simulation.complete_call()
    assert isinstance(error, SessionLost) and expected_message in str(error)


@pytest.mark.parametrize("has_pending_call", [False, True])
def test_close_half_closes_only_an_idle_stream(has_pending_call):
    simulation = open_session()
    if has_pending_call:
        simulation.submit_call()
    simulation.execute_commands(simulation.machine.close())
    assert simulation.is_half_closed == simulation.has_stream == (not has_pending_call)
    assert simulation.machine.can_reattach == has_pending_call
    assert isinstance(simulation.outcomes.get(1), SessionLost) == has_pending_call
    with pytest.raises(SessionLost, match="closed"):
        simulation.submit_call()
