"""Ten times the session capacity of 2 GiB, with 4K frames, late detections and video."""

import itertools
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.drills.common import SCENE, DrillResult
from siamfast_cli.benchmarking.measurements import create_memory_reader
from siamfast_client import Client, Detections, Frame, Overloaded, Session, TrackResult
from siamfast_core.video import open_video_writer
from siamfast_testing.scenes import Scene
from siamfast_testing.server_process import ServerProcess

LIMIT_BYTES = 2 * 2**30
CLIENT_COUNT = 120
"""About 12 such streams exhaust the session memory under `LIMIT_BYTES`."""
DURATION_S = 40
DETECTION_COUNT = 300


class LoadGenerator:
    def __init__(self, directory: Path) -> None:
        self.stop = threading.Event()
        scene = Scene(1920, 1080, DETECTION_COUNT, object_size=24)
        self._images, self._boxes = list(scene.render_frames(2)), scene.get_boxes(0)
        self._4k_image = np.tile(self._images[0], (2, 2, 1))
        self._video_path = directory / "scene.mp4"
        with open_video_writer(self._video_path, 25) as write_frame:
            for image in scene.render_frames(50):
                write_frame(image)

    def run_client(self, address: str, client_type: int) -> Counter[str]:
        """Stream until `stop` is set, retrying after each rejection. Return counts by outcome."""
        outcomes = Counter[str]()
        with Client(address, timeout_s=120) as client:
            while not self.stop.is_set():
                try:
                    with client.session() as session:
                        for result in self._start_stream(session, client_type):
                            outcomes["rejected" if result.error else "tracked"] += 1
                            if self.stop.is_set():
                                break
                except Overloaded as error:
                    outcomes[
                        "rejected" if "--max-" in str(error) else "rejected_without_limit"
                    ] += 1
                    self.stop.wait(2)
        return outcomes

    def _start_stream(self, session: Session, client_type: int) -> Iterator[TrackResult]:
        if client_type == 0:
            return session.track_stream(itertools.repeat(self._4k_image))
        if client_type < 4:
            return session.track_stream(
                map(self._create_frame_with_late_detections, itertools.count())
            )
        return session.track_video(self._video_path, self._boxes[:50])

    def _create_frame_with_late_detections(self, index: int) -> Frame:
        detections = Detections(self._boxes, np.ones(DETECTION_COUNT), frame_id=max(index - 8, 0))
        return Frame(self._images[index % 2], index, detections)


def run_drill(device: str) -> DrillResult:
    flags, peak_bytes = ["--device", device, "--max-memory-bytes", str(LIMIT_BYTES)], 0
    with (
        tempfile.TemporaryDirectory() as directory,
        ServerProcess(flags) as replica,
        ThreadPoolExecutor(CLIENT_COUNT) as executor,
    ):
        load, read_resident_bytes = (
            LoadGenerator(Path(directory)),
            create_memory_reader(replica.process.pid),
        )
        futures = [
            executor.submit(load.run_client, replica.address, index % 10)
            for index in range(CLIENT_COUNT)
        ]
        max_session_count, deadline = 0.0, time.monotonic() + DURATION_S
        try:
            for sample_index in itertools.takewhile(
                lambda _: time.monotonic() < deadline, itertools.count()
            ):
                peak_bytes = max(peak_bytes, read_resident_bytes())
                if sample_index % 100 == 0:
                    max_session_count = max(
                        max_session_count, replica.scrape_metric("siamfast_sessions")
                    )
                time.sleep(0.01)
        finally:
            load.stop.set()
        outcomes = sum((future.result() for future in futures), Counter[str]())
        with Client(replica.address) as client, client.session() as session:
            is_still_serving = (
                len(session.init_targets(SCENE.render_frame(0), SCENE.get_boxes(0))) == 1
            )
    return DrillResult(
        measurements={
            "clients": CLIENT_COUNT,
            "peak session count": int(max_session_count),
            "frames tracked": outcomes["tracked"],
            "sessions and frames rejected": outcomes["rejected"],
            "peak memory, MiB": peak_bytes >> 20,
        },
        checks={
            "within --max-memory-bytes": peak_bytes <= LIMIT_BYTES,
            "each rejection names its limit": not outcomes["rejected_without_limit"],
            "tracks under load, and serves afterwards": outcomes["tracked"] > 0
            and is_still_serving,
        },
    )
