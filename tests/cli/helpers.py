"""Build `siamfast track` command lines, and parse the command's output."""

import json
import resource
import subprocess
import sys

TRACK_COMMAND = [sys.executable, "-m", "siamfast_cli", "track"]


def format_box_flags(boxes, source_prefix=""):
    return [f"--box={source_prefix}{','.join(map(str, box))}" for box in boxes]


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def run_track_with_file_size_limit(max_bytes, *arguments):
    return subprocess.run(
        [*TRACK_COMMAND, *map(str, arguments)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes)),
        capture_output=True,
        text=True,
        timeout=120,
    )
