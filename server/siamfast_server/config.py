"""The server's settings. Each is a `siamfast serve` flag and an environment variable.

This module needs no package from an extra, so that `siamfast serve --help` works without them.
"""

import sys
from dataclasses import dataclass, field, fields
from typing import Any

from siamfast_core.addresses import split_address
from siamfast_core.errors import InvalidInput
from siamfast_core.images import DEFAULT_MAX_PIXELS

OFF = "off"
ENVIRONMENT_PREFIX = "SIAMFAST_"
MAX_WORKERS = 32
_MAX_GRPC_MESSAGE_BYTES = 2**31 - 1
_LOG_LEVELS = ("debug", "info", "warning", "error")


def get_flag_name(setting_name: str) -> str:
    return "--" + setting_name.replace("_", "-")


def get_variable_name(setting_name: str) -> str:
    return ENVIRONMENT_PREFIX + setting_name.upper()


def _define_setting(default: object, help_text: str, is_secret: bool = False) -> Any:
    return field(default=default, repr=not is_secret, metadata={"help": help_text})


@dataclass(frozen=True)
class ServerConfig:
    """The only definition of the settings. A field with `repr=False` is never printed.

    Raises:
        InvalidInput: A value is out of range. The message names its flag.
    """

    listen: str = _define_setting("127.0.0.1:50051", "gRPC address; port 0 selects a free port")
    metrics_listen: str = _define_setting(
        "127.0.0.1:9090", f"address of /metrics and /ready, or {OFF}"
    )
    device: str = _define_setting("auto", "auto, cpu, cuda or cuda:N")
    precision: str = _define_setting(
        "auto", "numeric precision of the network: auto, int8, fp32, bf16 or fp16"
    )
    weights: str = _define_setting("", "a weights file, or the name of shipped weights")
    log_level: str = _define_setting("info", ", ".join(_LOG_LEVELS))

    token: str = _define_setting("", "bearer token that clients must send", is_secret=True)
    token_file: str = _define_setting("", "file of accepted bearer tokens, one per line")
    tls_cert: str = _define_setting("", "PEM certificate chain; enables TLS")
    tls_key: str = _define_setting("", "PEM private key of --tls-cert")
    tls_client_ca: str = _define_setting("", "PEM CA that must have issued client certificates")
    insecure: bool = _define_setting(
        False, "listen on a non-loopback address without a token or client certificate"
    )

    max_memory_bytes: int = _define_setting(
        0, "total host memory (default: 80%% of the machine's or container's)"
    )
    max_frame_pixels: int = _define_setting(DEFAULT_MAX_PIXELS, "pixels per frame")
    max_message_bytes: int = _define_setting(64 * 2**20, "bytes per request")
    max_queued_bytes: int = _define_setting(
        4 * 2**30, "decoded bytes of all queued and running frames"
    )
    max_queued_frames: int = _define_setting(4, "queued and running frames per stream")
    max_sessions: int = _define_setting(256, "sessions on the server")
    max_targets: int = _define_setting(1000, "targets per session")
    max_total_targets: int = _define_setting(50_000, "targets in all sessions")
    max_detections: int = _define_setting(5000, "detections per request")
    idle_timeout_s: float = _define_setting(
        300.0, "lifetime of a session without a stream, after its last call"
    )
    reattach_s: float = _define_setting(
        10.0, "lifetime of a resumable session after its stream disconnects"
    )

    batch_pixels: int = _define_setting(16 * 1920 * 1080, "pixels per batch of several frames")
    batch_targets: int = _define_setting(2048, "targets and detections per batch of several frames")
    workers: int = _define_setting(
        0, "processes that hold sessions; 1 is the server's own (default: 1, or up to 6 on a GPU)"
    )
    decode_threads: int = _define_setting(8, "maximum number of decoding threads per worker")
    drain_timeout_s: float = _define_setting(
        20.0, "time from SIGTERM until open streams are cancelled"
    )
    worker_timeout_s: float = _define_setting(
        5.0, "a worker that does not respond for this long is replaced"
    )
    step_timeout_s: float = _define_setting(120.0, "the process exits if a model step takes longer")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if setting.type in (int, float) and value != setting.default and not 0 < value < 2**63:
                raise InvalidInput(
                    f"{get_flag_name(setting.name)} must be above 0 and below 2**63, got {value}"
                )
        if self.max_message_bytes > _MAX_GRPC_MESSAGE_BYTES:
            raise InvalidInput(
                f"--max-message-bytes must be at most {_MAX_GRPC_MESSAGE_BYTES}, "
                f"got {self.max_message_bytes}"
            )
        if self.workers > MAX_WORKERS:
            raise InvalidInput(f"--workers must be at most {MAX_WORKERS}, got {self.workers}")
        if self.workers > 1 and sys.platform != "linux":
            raise InvalidInput(f"--workers above 1 requires Linux, got {self.workers}")
        if self.log_level not in _LOG_LEVELS:
            raise InvalidInput(f"--log-level must be one of {_LOG_LEVELS}, got {self.log_level!r}")
        split_address(self.listen)
        if self.metrics_listen != OFF:
            split_address(self.metrics_listen)

    @property
    def retained_state_count(self) -> int:
        """Enough states to rewind a resumable session past every response that may be lost."""
        return self.max_queued_frames + 2

    def describe_limit(self, setting_name: str) -> str:
        """Return a limit's value and flag, for an error message."""
        return f"the limit of {getattr(self, setting_name)} ({get_flag_name(setting_name)})"
