"""Bytes and CPU time per frame when a video is sent as compressed packets, JPEG or raw pixels."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import psutil

from siamfast.v1 import tracker_pb2 as pb
from siamfast_cli.arguments import add_json_argument, add_model_arguments
from siamfast_cli.backend import ModelChoice
from siamfast_cli.local_server import run_local_server
from siamfast_cli.main import run_script
from siamfast_cli.report import Row, open_report
from siamfast_client import Client, TrackResult
from siamfast_client.encoding import Encoding
from siamfast_client.transport.resumable_stream import ResponseFuture, ResumableStream
from siamfast_core.video import Video
from siamfast_testing.server_process import ServerProcess

BOX = [100, 100, 180, 220]
"""One target, so that transport dominates the cost."""
ENCODING_BY_TRANSPORT: dict[str, Encoding] = {"packets": "jpeg", "jpeg": "jpeg", "raw": "raw"}


def _track_video(client: Client, path: Path, transport: str) -> Iterator[TrackResult]:
    with client.session() as session:
        if transport == "packets":
            yield from session.track_video(path, [BOX])
            return
        frames = iter(Video(path))
        session.init_targets(next(frames), [BOX])
        yield from session.track_stream(frames)


def _count_bytes_sent(client: Client, path: Path, transport: str) -> int:
    sizes, submit = [], ResumableStream.submit_request

    def submit_and_count(stream: ResumableStream, request: pb.TrackRequest) -> ResponseFuture:
        sizes.append(request.ByteSize())
        return submit(stream, request)

    with patch.object(ResumableStream, "submit_request", submit_and_count):
        for _ in _track_video(client, path, transport):
            pass
    return sum(sizes)


def measure_transport(server: ServerProcess, path: Path, transport: str) -> Row:
    process = psutil.Process(server.process.pid)
    with Client(server.address, encoding=ENCODING_BY_TRANSPORT[transport]) as client:
        # A separate pass, since ByteSize() costs as much as serializing the message.
        byte_count = _count_bytes_sent(client, path, transport)
        client_s, server_s = time.process_time(), sum(process.cpu_times()[:2])
        frame_count = sum(1 for _ in _track_video(client, path, transport))
        client_s, server_s = time.process_time() - client_s, sum(process.cpu_times()[:2]) - server_s
    return {
        "video": path.parent.name if path.stem == "video" else path.name,
        "transport": transport,
        "kb_per_frame": byte_count / frame_count / 1e3,
        "ratio_to_file_size": byte_count / path.stat().st_size,
        "client_cpu_ms": 1000 * client_s / frame_count,
        "server_cpu_ms": 1000 * server_s / frame_count,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", type=Path, metavar="VIDEO", help="H.264 or H.265")
    add_json_argument(parser)
    add_model_arguments(parser)
    args = parser.parse_args()
    with open_report(args.json) as report, run_local_server(ModelChoice.from_args(args)) as server:
        report.add_rows(
            [
                measure_transport(server, path, transport)
                for path in args.videos
                for transport in ENCODING_BY_TRANSPORT
            ]
        )
    return 0


if __name__ == "__main__":
    raise SystemExit(run_script(main))
