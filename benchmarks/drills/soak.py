"""20,000 small frames and 1,000 abandoned sessions: memory is constant, and gauges return to 0."""

import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from benchmarks.drills.common import SCENE, DrillResult, create_initial_targets, encode_raw_image
from siamfast.v1 import tracker_pb2 as pb
from siamfast.v1.tracker_pb2_grpc import TrackerStub
from siamfast_cli.benchmarking.measurements import create_memory_reader
from siamfast_client import Client
from siamfast_testing.polling import wait_until
from siamfast_testing.server_process import ServerProcess

ROUND_COUNT = 10
STREAM_COUNT = 8
FRAMES_PER_STREAM = 250
ABANDONED_PER_ROUND = 100
MAX_GROWTH_FRACTION = 0.05
GAUGES = ("sessions", "streams", "targets", "queued_bytes")


def _track_stream(client: Client) -> int:
    with client.session() as session:
        session.init_targets(SCENE.render_frame(0), SCENE.get_boxes(0))
        return sum(
            not result.error
            for result in session.track_stream(SCENE.render_frames(FRAMES_PER_STREAM))
        )


def _abandon_iterator(client: Client, _: TrackerStub) -> None:
    session = client.session()
    session.init_targets(SCENE.render_frame(0), SCENE.get_boxes(0))
    next(session.track_stream(itertools.repeat(SCENE.render_frame(0))))


def _abandon_unary_session(_: Client, stub: TrackerStub) -> None:
    image = encode_raw_image(SCENE.render_frame(0))
    stub.InitTargets(
        pb.InitTargetsRequest(
            new_session=pb.NewSession(), image=image, targets=create_initial_targets()
        )
    )


def _cancel_mid_stream(_: Client, stub: TrackerStub) -> None:
    cancelled, image = threading.Event(), encode_raw_image(SCENE.render_frame(0))

    def generate_requests() -> Iterator[pb.TrackRequest]:
        yield pb.TrackRequest(
            new_session=pb.NewSession(), image=image, add_targets=create_initial_targets()
        )
        yield from [pb.TrackRequest(image=image)] * 3
        cancelled.wait()

    call = stub.Track(generate_requests())
    next(call)
    call.cancel()
    cancelled.set()


def _are_gauges_zero(replica: ServerProcess) -> bool:
    return not any(replica.scrape_metric(f"siamfast_{gauge}") for gauge in GAUGES)


def run_drill(device: str) -> DrillResult:
    """The first round is the warm-up."""
    frame_count, server_mb, client_mb = 0, [], []
    abandon_functions = itertools.cycle(
        [_abandon_iterator, _abandon_unary_session, _cancel_mid_stream]
    )
    with (
        ServerProcess(
            ["--device", device, "--idle-timeout-s", "1", "--reattach-s", "1"]
        ) as replica,
        Client(replica.address) as client,
        grpc.insecure_channel(replica.address) as channel,
        ThreadPoolExecutor(STREAM_COUNT) as executor,
    ):
        stub = TrackerStub(channel)
        for _ in range(ROUND_COUNT):
            frame_count += sum(executor.map(_track_stream, [client] * STREAM_COUNT))
            round_functions = itertools.islice(abandon_functions, ABANDONED_PER_ROUND)
            list(executor.map(lambda abandon: abandon(client, stub), round_functions))
            wait_until(lambda: _are_gauges_zero(replica), "the gauges to return to 0", timeout_s=30)
            server_mb.append(create_memory_reader(replica.process.pid)() / 1e6)
            client_mb.append(create_memory_reader()() / 1e6)
        are_gauges_zero = _are_gauges_zero(replica)

    growth = max(server_mb) / server_mb[0] - 1
    return DrillResult(
        measurements={
            "frames": frame_count,
            "abandoned sessions": ROUND_COUNT * ABANDONED_PER_ROUND,
            "server memory by round, MB": [round(mb) for mb in server_mb],
            "client memory by round, MB": [round(mb) for mb in client_mb],
            "server growth after warm-up, %": round(100 * growth, 1),
        },
        checks={
            "every frame tracked": frame_count == ROUND_COUNT * STREAM_COUNT * FRAMES_PER_STREAM,
            "server memory growth at most 5%": growth <= MAX_GROWTH_FRACTION,
            "gauges back at 0": are_gauges_zero,
        },
    )
