"""Real servers on real sockets inside the test process, and a gRPC client without the SDK."""

import asyncio
import queue
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import cache

import cv2
import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from siamfast.v1 import tracker_pb2 as pb
from siamfast.v1.tracker_pb2_grpc import TrackerStub
from siamfast_client import Client
from siamfast_model import Engine, Tracker
from siamfast_server.api.authentication import AccessPolicy
from siamfast_server.config import ServerConfig
from siamfast_server.server import Server
from siamfast_server.sessions.request import RequestStatus
from siamfast_testing.polling import wait_until
from siamfast_testing.scenes import Scene

SCENE = Scene(160, 120, 2, object_size=28, speed=0.04)
IMAGE, BOXES = SCENE.render_frame(0), SCENE.get_boxes(0)
SMALL_IMAGE = IMAGE[:48, :64].copy()
TIMEOUT_S = 60


@cache
def get_real_engine():
    return Engine(device="cpu")


def create_reference_tracker(**options):
    return Tracker(engine=get_real_engine(), **options)


@cache
def _get_server_loop():
    """All servers share one loop, since grpc.aio does not support loops in several threads."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def run_on_loop(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _get_server_loop())


class InstrumentedEngine:
    """The real engine, with an event that blocks its steps and a hook that can raise."""

    def __init__(self, engine=None):
        self._engine = engine or get_real_engine()
        self.steps_allowed = threading.Event()
        self.steps_allowed.set()
        self.step_blocked = threading.Event()
        self.batch_frame_counts = []
        self.before_step = lambda jobs: None

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def warm_up(self, target_count):
        assert self.steps_allowed.wait(TIMEOUT_S)

    def step(self, jobs):
        if not self.steps_allowed.is_set():
            self.step_blocked.set()
            assert self.steps_allowed.wait(TIMEOUT_S)
        self.batch_frame_counts.append(sum(job.request.track for job in jobs))
        self.before_step(jobs)
        return self._engine.step(jobs)

    @contextmanager
    def block_steps(self):
        self.step_blocked.clear()
        self.steps_allowed.clear()
        try:
            yield
        finally:
            self.steps_allowed.set()


class RawStream:
    def __init__(self, stub, metadata=()):
        self._requests = queue.SimpleQueue()
        self.call = stub.Track(iter(self._requests.get, None), TIMEOUT_S, metadata)

    def send(self, **fields):
        self._requests.put(pb.TrackRequest(**fields))

    def receive(self):
        return next(self.call)

    def send_and_receive(self, **fields):
        self.send(**fields)
        return self.receive()

    def close(self):
        self.call.cancel()
        self._requests.put(None)


class RunningServer:
    def __init__(self, engine=None, started=True, **settings):
        self.engine = engine or InstrumentedEngine()
        self.clock_offset_s = 0
        defaults = {"listen": "127.0.0.1:0", "metrics_listen": "off"}
        config = ServerConfig(**defaults | settings)
        self._cleanup = ExitStack()
        self._stop_future = None

        async def create_server():
            clock = lambda: time.monotonic() + self.clock_offset_s  # noqa: E731
            return Server(config, AccessPolicy(config), self.engine, clock)

        self.server = run_on_loop(create_server()).result()
        self.start_future = run_on_loop(self.server.start())
        self.watchdog = run_on_loop(self.server.backend.wait_for_failure())
        if started:
            try:
                self.start_future.result()
            except BaseException:
                self.close()
                raise

    @property
    def address(self):
        return self.server.address

    def create_channel(self, options=()):
        return self._cleanup.enter_context(grpc.insecure_channel(self.address, options))

    def create_stub(self, options=()):
        return TrackerStub(self.create_channel(options))

    def create_client(self, **options):
        return self._cleanup.enter_context(Client(self.address, **options))

    def open_session(self, **options):
        return self.create_client().session(**options)

    def open_stream(self, metadata=(), options=()):
        stream = RawStream(self.create_stub(options), metadata)
        self._cleanup.callback(stream.close)
        return stream

    def open_session_stream(self, **new_session):
        stream = self.open_stream()
        assert stream.send_and_receive(new_session=pb.NewSession(**new_session)).session_id
        return stream

    def is_healthy(self):
        request = health_pb2.HealthCheckRequest(service="siamfast.v1.Tracker")
        reply = health_pb2_grpc.HealthStub(self.create_channel()).Check(request, TIMEOUT_S)
        return reply.status == health_pb2.HealthCheckResponse.SERVING

    def get_metric(self, name, **labels):
        return self.server.registry.get_sample_value(f"siamfast_{name}", labels)

    def wait_for_metric(self, name, value, **labels):
        wait_until(
            lambda: self.get_metric(name, **labels) == value, f"{name} == {value}", TIMEOUT_S
        )

    def wait_until_decoded(self, min_request_count=0):
        async def is_decoding():
            sessions = self.server.backend.store.list_sessions()
            statuses = [
                request.status for session in sessions for request in session.queue.requests
            ]
            return len(statuses) < min_request_count or RequestStatus.DECODING in statuses

        wait_until(lambda: not run_on_loop(is_decoding()).result(), "decoding", TIMEOUT_S)

    def wait_until_empty(self):
        for gauge in ("streams", "sessions", "targets", "queued_bytes", "session_bytes"):
            self.wait_for_metric(gauge, 0)

    def drain(self):
        async def stop():
            await self.server.drain()
            await self.server.close()

        self._stop_future = self._stop_future or run_on_loop(stop())
        return self._stop_future

    def simulate_crash(self):
        """Cancel every stream, without a handoff."""
        run_on_loop(self.server._grpc.stop(0)).result()

    def disconnect(self):
        self._cleanup.close()

    def close(self):
        self.engine.steps_allowed.set()
        self.disconnect()
        self.watchdog.cancel()
        self.drain().result()


@pytest.fixture
def serve():
    """Yield a function that starts a server with the given settings."""
    with ExitStack() as stack:

        def start(**settings):
            running_server = RunningServer(**settings)
            stack.callback(running_server.close)
            return running_server

        yield start


@pytest.fixture
def server(serve):
    return serve()


def create_raw_image(image, pixel_format=pb.PIXEL_FORMAT_BGR, size=None):
    width, height = size or image.shape[1::-1]
    return pb.Image(
        raw=pb.RawImage(format=pixel_format, width_px=width, height_px=height, data=image.tobytes())
    )


def encode_image(image, extension=".jpg"):
    return cv2.imencode(extension, image)[1].tobytes()


def create_new_targets(boxes=BOXES, **fields):
    return pb.NewTargets(boxes_px=np.ravel(boxes).tolist(), **fields)


def get_boxes(response):
    return np.reshape(response.targets.boxes_px, (-1, 4))


@contextmanager
def expect_rpc_error(code, details=""):
    with pytest.raises(grpc.RpcError) as exception_info:
        yield
    assert (exception_info.value.code().name, details in exception_info.value.details()) == (
        code,
        True,
    ), exception_info


def assert_same_targets(result, expected, atol=0.05):
    for column in ("ids", "states", "class_ids"):
        np.testing.assert_array_equal(getattr(result, column), getattr(expected, column))
    np.testing.assert_allclose(result.boxes, expected.boxes, atol=atol)
