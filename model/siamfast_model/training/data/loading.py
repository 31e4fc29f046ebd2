"""Deliver clips to the device: new ones for each step, or samples from a replay buffer."""

import queue
import sys
import threading
import warnings
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import torch
from torch.utils.data import DataLoader

from siamfast_model.training.data.clips import ClipBatch, ClipDataset
from siamfast_model.training.data.dataset import TrainingDataset
from siamfast_model.training.data.sources import Track, read_frame
from siamfast_model.training.recipe import SceneSettings, Stage
from siamfast_model.training.synthesis.parameters import get_sprite_size
from siamfast_model.training.synthesis.sprites import extract_sprite

REPLAY_CHUNK_CLIPS = 16
"""Clips per message from a worker to the replay buffer."""
MAX_PENDING_CHUNKS = 8
MIN_REPLAY_STEPS = 4
"""Sampling starts when the buffer holds this many steps' clips."""


def fill_caches(dataset: TrainingDataset, scenes: SceneSettings, thread_count: int) -> None:
    """Decode the videos and extract the sprites once, for forked workers to share."""
    videos = dataset.videos.items if scenes.real_video_probability else []
    tracks = dataset.outlined_objects.items + dataset.video_objects.items
    sprite_px = get_sprite_size(scenes)

    def cache_sprites(track: Track) -> None:
        for instance in track:
            extract_sprite(instance, sprite_px)

    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(lambda video: read_frame(video.sequence, 0), videos))
        list(pool.map(cache_sprites, tracks))


def load_clips(
    dataset: TrainingDataset,
    stage: Stage,
    clip_count: int,
    seed: tuple[int, ...],
    first_step: int,
    worker_count: int,
    device: torch.device,
) -> Generator[ClipBatch, None, None]:
    """Yield `clip_count` clips on `device` for each step, from `first_step` on."""
    if not stage.replay_clips:
        batches = ClipDataset(dataset, stage, clip_count, seed)
        for clips in _start_workers(batches, first_step, worker_count, device):
            yield ClipBatch._make(column.to(device, non_blocking=True) for column in clips)
        return
    batches = ClipDataset(dataset, stage, REPLAY_CHUNK_CLIPS, (*seed, first_step))
    chunks = _start_workers(batches, 0, worker_count, device)
    yield from _replay_clips(chunks, stage.replay_clips, clip_count, device)


def _start_workers(
    batches: ClipDataset, first_index: int, worker_count: int, device: torch.device
) -> Iterator[ClipBatch]:
    # Forked workers share the sprite and frame caches, and inherit OpenCV's thread count.
    context = "fork" if worker_count and sys.platform == "linux" else None
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=count(first_index),
        num_workers=worker_count,
        pin_memory=device.type == "cuda",
        multiprocessing_context=context,
        generator=torch.Generator(),
    )
    with warnings.catch_warnings():
        # The workers take none of the locks of this process's other threads.
        warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
        return iter(loader)


def _replay_clips(
    chunks: Iterator[ClipBatch], capacity: int, clip_count: int, device: torch.device
) -> Iterator[ClipBatch]:
    pending = queue.Queue[ClipBatch | Exception](MAX_PENDING_CHUNKS)
    is_closed = threading.Event()

    def receive_chunks() -> None:
        try:
            while not is_closed.is_set():
                pending.put(next(chunks))
        except Exception as error:
            pending.put(error)

    receiver = threading.Thread(target=receive_chunks, name="siamfast-clips", daemon=True)
    receiver.start()
    chunk_capacity, chunk_count = -(-capacity // REPLAY_CHUNK_CLIPS), 0
    buffer: list[torch.Tensor] = []
    try:
        while True:
            missing_count = -(-MIN_REPLAY_STEPS * clip_count // REPLAY_CHUNK_CLIPS) - chunk_count
            for _ in range(max(missing_count, pending.qsize())):
                if isinstance(chunk := pending.get(), Exception):
                    raise chunk
                buffer = buffer or [
                    torch.empty(chunk_capacity, *c.shape, dtype=c.dtype, device=device)
                    for c in chunk
                ]
                for stored, column in zip(buffer, chunk, strict=True):
                    stored[chunk_count % chunk_capacity].copy_(column, non_blocking=True)
                chunk_count += 1
            filled = ClipBatch._make(stored[:chunk_count].flatten(0, 1) for stored in buffer)
            indices = torch.multinomial(filled.track_counts.float(), clip_count, replacement=True)
            yield ClipBatch._make(column[indices] for column in filled)
    finally:
        is_closed.set()
        while receiver.is_alive():
            if not pending.empty():
                pending.get()
            receiver.join(0.01)
