"""One runner behind several engines, as the server's workers use it."""

import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from siamfast_core.errors import Unavailable
from siamfast_model import Engine, Job, Request, Tracker
from siamfast_model.runtime.factory import create_remote_runner
from siamfast_model.runtime.ipc import protocol, server
from siamfast_model.runtime.ipc.transport import MessageDecoder, append_message
from siamfast_testing.polling import wait_until
from siamfast_testing.scenes import Scene
from tests.model.test_device_path import create_cuda_like_engine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


def create_clients(engine, count):
    runner_server = server.RunnerServer(engine.runner)
    endpoints = [runner_server.add_client() for _ in range(count)]
    runner_server.start()
    return runner_server, [
        Engine.from_runner(create_remote_runner(endpoint), engine.info, engine.settings)
        for endpoint in endpoints
    ]


def track_scene(engine, targets, frames=5):
    scene, tracker = Scene(320, 240, targets, object_size=24, seed=targets), Tracker(engine=engine)
    tracker.init_targets(scene.render_frame(0), scene.get_boxes(0))
    return np.array([result.boxes for result in tracker.track_stream(scene.render_frames(frames))])


@pytest.mark.parametrize(
    "create_engine",
    [
        Engine,
        create_cuda_like_engine,
        pytest.param(lambda: Engine(device="cuda"), marks=pytest.mark.cuda),
    ],
    ids=["default", "cuda-like", "cuda"],
)
def test_clients_get_the_boxes_of_a_local_run_while_the_pool_grows(create_engine, monkeypatch):
    monkeypatch.setattr(server, "SHARED_MEMORY_BYTES", 16 * 64**2 * 3)
    engine, counts = create_engine(), [1, 7, 40]
    _, clients = create_clients(engine, len(counts))
    with ThreadPoolExecutor(len(counts)) as threads:
        remote_boxes = list(threads.map(track_scene, clients, counts))
    for boxes, count in zip(remote_boxes, counts, strict=True):
        np.testing.assert_allclose(boxes, track_scene(engine, count), atol=0.5)


def test_pending_steps_are_merged_into_one_call(monkeypatch):
    engine, steps_allowed, sizes = Engine(device="cpu"), threading.Event(), []
    execute_tiles = engine.runner.execute_tiles
    runner_server, clients = create_clients(engine, 4)
    for client in clients:
        client.runner.template_pool.reserve_capacity(256)

    def wait_and_execute(crop, queries, slots):
        sizes.append(len(queries))
        assert steps_allowed.wait(60)
        return execute_tiles(crop, queries, slots)

    monkeypatch.setattr(engine.runner, "execute_tiles", wait_and_execute)
    with ThreadPoolExecutor(len(clients)) as threads:
        steps = [threads.submit(track_scene, clients[0], 1, 0)]
        wait_until(lambda: sizes, "the first step")
        steps += [threads.submit(track_scene, client, 2, 0) for client in clients[1:]]
        wait_until(lambda: len(runner_server._selector.select(0)) == 3, "the others")
        steps_allowed.set()
    assert [step.exception() for step in steps] == [None] * 4
    assert sizes == [1, 6]


def test_snapshot_moves_between_clients(engine):
    _, (first, second) = create_clients(engine, 2)
    scene = Scene(320, 240, 3)
    [initial_outcome] = first.step(
        [
            Job(
                first.create_session(),
                Request.from_new_targets(scene.get_boxes(0)),
                scene.render_frame(0),
            )
        ]
    )
    track_scene(second, 5)
    restored_state = second.restore_snapshot(first.create_snapshot(initial_outcome.state))
    [expected], [actual] = (
        client.step([Job(state, Request(track=True), scene.render_frame(1))])
        for client, state in ((first, initial_outcome.state), (second, restored_state))
    )
    np.testing.assert_allclose(actual.result.boxes, expected.result.boxes, atol=0.01)


@pytest.mark.parametrize(
    ("error_type", "expected_type"),
    [(MemoryError, MemoryError), (Unavailable, Unavailable), (KeyError, RuntimeError)],
)
@pytest.mark.parametrize("method_name", ["execute_tiles", "check_device"])
def test_server_error_is_raised_in_the_client(
    engine, monkeypatch, method_name, error_type, expected_type
):
    def raise_error(*_):
        raise error_type("injected")

    _, [client] = create_clients(engine, 1)
    with monkeypatch.context() as patch, pytest.raises(expected_type, match="injected"):
        patch.setattr(engine.runner, method_name, raise_error)
        client.check_device()
        track_scene(client, 1, 1)
    assert track_scene(client, 1, 1).shape == (1, 1, 4)


@given(
    st.lists(arrays(st.sampled_from(["f2", "f4", "i8"]), array_shapes(min_side=0)), max_size=5),
    st.integers(1, 200),
)
def test_arrays_round_trip_in_any_fragmentation(expected_arrays, fragment_size):
    stream, decoder, replies = bytearray(), MessageDecoder(protocol.RunnerReply), []
    for array in expected_arrays:
        append_message(stream, protocol.ArrayReply(array.T))
    for start in range(0, len(stream), fragment_size):
        replies += decoder.decode_messages(stream[start : start + fragment_size])
    for reply, expected in zip(replies, expected_arrays, strict=True):
        np.testing.assert_array_equal(reply.array, expected.T, strict=True)


@pytest.mark.parametrize("message", [protocol.EmptyReply(), protocol.ResizeStorage("256")])
def test_message_of_the_wrong_type_is_rejected(message):
    append_message(stream := bytearray(), message)
    with pytest.raises(msgspec.ValidationError):
        list(MessageDecoder(protocol.RunnerRequest).decode_messages(stream))


def test_a_client_that_stops_within_a_message_blocks_no_other_client():
    engine = Engine(device="cpu")
    runner_server = server.RunnerServer(engine.runner)
    runner_server.start()
    stalled, other = (runner_server.add_client() for _ in range(2))
    with socket.socket(fileno=stalled.connections[0].socket) as stalled_socket:
        stalled_socket.sendall(b"\xff")
        client = Engine.from_runner(create_remote_runner(other), engine.info, engine.settings)
        np.testing.assert_allclose(track_scene(client, 2), track_scene(engine, 2), atol=0.5)
