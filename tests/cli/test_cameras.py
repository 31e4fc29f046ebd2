"""`siamfast track` on real RTSP cameras, on loopback."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from benchmarks.drills.rtsp import RtspCamera, run_rtsp_server
from siamfast_core.video import Video
from siamfast_testing.polling import wait_until
from siamfast_testing.scenes import Scene
from siamfast_testing.server_process import ServerProcess
from tests.cli.helpers import (
    TRACK_COMMAND,
    format_box_flags,
)

pytestmark = pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs mediamtx: make tools")
SCENE = Scene(256, 144, 2, object_size=32, speed=0.004, seed=1)
# With the default timeout, a loaded machine can take longer than that to open 19 cameras.
RUN_WITH_LONG_CONNECT_TIMEOUT = """
from unittest.mock import patch

from siamfast_cli.main import main

with patch("siamfast_core.video.connection.CONNECT_TIMEOUT_S", 120):
    raise SystemExit(main())
"""


@pytest.fixture
def camera():
    with run_rtsp_server() as url, RtspCamera(f"{url}/door", SCENE) as camera:
        yield camera


@contextmanager
def start_track_process(*arguments, stderr=subprocess.PIPE, program=TRACK_COMMAND):
    command = [
        *program,
        *map(str, arguments),
        *format_box_flags(SCENE.get_boxes(0)),
        "--jsonl",
        "-",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def read_row_matching(process, condition):
    return next(row for row in map(json.loads, process.stdout) if condition(row))


def test_ids_persist_across_disconnection_resolution_change_and_stall(
    camera, server_address, tmp_path
):
    log_path = tmp_path / "stderr.log"

    def count_reconnections():
        return log_path.read_text().count("reconnecting")

    def is_at_scale(row, scale):
        x0, _, x1, _ = SCENE.get_boxes(0)[row["id"] - 1]
        return round((row["box"][2] - row["box"][0]) / (x1 - x0)) == scale

    with (
        log_path.open("w") as log_file,
        start_track_process(camera.url, "--server", server_address, stderr=log_file) as process,
    ):
        read_row_matching(process, lambda row: row["frame"] > 3)
        camera.start_motion()
        camera.disconnect()
        wait_until(lambda: count_reconnections() == 1, "the disconnection to be detected")
        camera.connect(scale=2)
        stall_time_s = read_row_matching(process, lambda row: is_at_scale(row, 2))["time"]
        camera.is_stalled = True
        wait_until(lambda: count_reconnections() == 2, "the read timeout to expire")
        camera.is_stalled = False
        # Only frames after the stall can be this late. 1 s more lets the boxes converge.
        resume_time_s = read_row_matching(process, lambda row: row["time"] > stall_time_s + 9)[
            "time"
        ]
        rows = [
            read_row_matching(process, lambda row: row["time"] > resume_time_s + 1)
            for _ in range(2)
        ]
        ground_truth = 2 * SCENE.get_boxes(camera.frame_index)
        process.terminate()
        process.communicate(timeout=60)
    assert (count_reconnections(), process.returncode) == (2, 0)
    assert [(row["id"], row["state"]) for row in rows] == [(1, "TRACKED"), (2, "TRACKED")]
    np.testing.assert_allclose([row["box"] for row in rows], ground_truth, atol=10)


@pytest.mark.parametrize("stop_cause", ["SIGTERM", "SIGINT", "camera", "server"])
def test_live_outputs_are_saved_for_every_stop_cause(camera, tmp_path, stop_cause):
    output = tmp_path / "out.mp4"
    flags = "--output", output, "--reconnect-s", 1, "--server"
    with (
        ServerProcess() as server,
        start_track_process(camera.url, *flags, server.address) as process,
    ):
        read_row_matching(process, lambda row: row["frame"] >= 5)
        if stop_cause == "camera":
            camera.disconnect()
        elif stop_cause == "server":
            server.kill()
        else:
            process.send_signal(getattr(signal, stop_cause))
        errors = process.communicate(timeout=60)[1]
    is_error = stop_cause in ("camera", "server")
    assert (process.returncode, "error:" in errors) == (2 * is_error, is_error), errors
    assert len(list(Video(output))) >= 5 and list(tmp_path.iterdir()) == [output]


def test_unresponsive_camera_does_not_delay_19_others(camera, server_address):
    with ExitStack() as stack:
        unresponsive_listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        urls = [f"rtsp://127.0.0.1:{unresponsive_listener.getsockname()[1]}/a"]
        urls += [f"{camera.url}?channel={channel_index}" for channel_index in range(19)]
        program = sys.executable, "-c", RUN_WITH_LONG_CONNECT_TIMEOUT, "track"
        process = stack.enter_context(
            start_track_process(*urls, "--server", server_address, program=program)
        )
        active_sources = set()
        pending_connection = stack.enter_context(unresponsive_listener.accept()[0])
        wait_until(
            lambda: (
                active_sources.add(json.loads(process.stdout.readline())["source"])
                or len(active_sources) == 19
            ),
            "every camera",
        )
        # The connection is still open, so the client has not timed out on its first request.
        pending_connection.setblocking(False)
        assert pending_connection.recv(4096).startswith(b"OPTIONS")
        with pytest.raises(BlockingIOError):
            pending_connection.recv(1)
