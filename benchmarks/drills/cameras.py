"""Eight RTSP cameras are tracked through a server, while they and the server restart."""

import signal
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field

from benchmarks.drills.common import DrillResult, wait_for_results
from benchmarks.drills.rtsp import FPS, RtspCamera, run_rtsp_server
from siamfast_client import Client, TargetState, TrackResult
from siamfast_core.video import Video
from siamfast_model.evaluation.overlap import compute_corner_iou
from siamfast_testing.scenes import Scene
from siamfast_testing.server_process import ServerProcess

CAMERA_COUNT = 8
OUTAGE_S = 2.0


@dataclass
class CameraStream:
    camera: RtspCamera
    results: list[TrackResult] = field(default_factory=list)
    video: Video | None = None

    def track_camera(self, client: Client) -> None:
        self.video = Video(self.camera.url)
        with client.session(drop_late=True) as session:
            for result in session.track_video(self.video, self.camera.scene.get_boxes(0)):
                self.results.append(result)

    def has_correct_tracks(self) -> bool:
        if not self.results or (last_result := self.results[-1]).error:
            return False
        ground_truth = self.camera.scene.get_boxes(self.camera.frame_index)
        is_correct = (last_result.states == TargetState.TRACKED) & (
            compute_corner_iou(last_result.boxes, ground_truth) > 0.5
        )
        return last_result.ids[is_correct].tolist() == [1, 2]


def _count_recovered(streams: list[CameraStream], futures: list[Future[None]]) -> int:
    """Return how many streams track both objects correctly, after 2 s more of video."""
    wait_for_results([stream.results for stream in streams], futures, 2 * FPS)
    time.sleep(2)  # Lets queued frames drain, since the ground truth follows the wall clock.
    return sum(map(CameraStream.has_correct_tracks, streams))


def run_drill(device: str) -> DrillResult:
    with (
        run_rtsp_server() as url,
        ServerProcess(["--device", device]) as replica,
        ExitStack() as stack,
    ):
        return _inject_failures(stack, url, replica)


def _inject_failures(stack: ExitStack, url: str, replica: ServerProcess) -> DrillResult:
    scenes = [Scene(640, 360, 2, speed=0.01, seed=seed) for seed in range(CAMERA_COUNT)]
    cameras = [
        stack.enter_context(RtspCamera(f"{url}/{camera_index}", scene))
        for camera_index, scene in enumerate(scenes)
    ]
    streams, client = list(map(CameraStream, cameras)), stack.enter_context(Client(replica.address))
    executor = stack.enter_context(ThreadPoolExecutor(CAMERA_COUNT))
    futures = [executor.submit(stream.track_camera, client) for stream in streams]
    recovered_counts = {}
    try:
        _count_recovered(streams, futures)
        for camera in cameras:
            camera.start_motion()
        recovered_counts["at the start"] = _count_recovered(streams, futures)
        for stop_signal in (signal.SIGTERM, signal.SIGKILL):
            list(map(RtspCamera.disconnect, cameras))
            time.sleep(OUTAGE_S)
            list(map(RtspCamera.connect, cameras))
            recovered_counts[f"cameras restarted, before {stop_signal.name}"] = _count_recovered(
                streams, futures
            )
            replica.process.send_signal(stop_signal)
            replica.process.wait(60)
            replica.start()
            recovered_counts[f"server restarted by {stop_signal.name}"] = _count_recovered(
                streams, futures
            )
    finally:
        for stream in streams:
            if stream.video:
                stream.video.stop()
    for future in futures:
        future.result()
    results = [result for stream in streams for result in stream.results]
    frame_ids = [[result.frame_id for result in stream.results] for stream in streams]
    return DrillResult(
        measurements={
            "frames": len(results),
            "skipped frames": sum(result.skipped for result in results),
            "undecodable frames": sum(bool(result.error) for result in results),
            **{
                f"correct: {event}": f"{count} of {CAMERA_COUNT}"
                for event, count in recovered_counts.items()
            },
        },
        checks={
            "one result per frame, in order": all(ids == [*range(len(ids))] for ids in frame_ids),
            "no id lost": set(recovered_counts.values()) == {CAMERA_COUNT},
        },
    )
