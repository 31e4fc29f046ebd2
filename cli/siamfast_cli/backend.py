"""Select the in-process tracker or a server, and import only the selected one."""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

from siamfast_cli.arguments import add_model_arguments
from siamfast_core.errors import InvalidInput

if TYPE_CHECKING:
    from siamfast_client import Session
    from siamfast_detect import Detector
    from siamfast_model import Engine, Tracker

type SessionFactory = Callable[[bool], AbstractContextManager[Session | Tracker]]
"""The argument is `drop_late`: whether the session can skip frames to bound its latency."""


def add_backend_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    group = parser.add_argument_group("server", "A token is read from SIAMFAST_TOKEN.")
    group.add_argument("--server", metavar="ADDRESS", help="track on this server, not in process")
    group.add_argument("--tls", action="store_true", help="connect with TLS")
    group.add_argument("--tls-ca", metavar="FILE", help="connect with TLS, trusting this CA")
    group.add_argument(
        "--encoding", choices=["raw", "jpeg", "png"], help="default: raw to this host, else jpeg"
    )


class ModelChoice(NamedTuple):
    weights: str | None = None
    device: str = "auto"
    precision: str = "auto"

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> "ModelChoice":
        return cls(args.weights, args.device, args.precision)

    def load(self) -> "Engine":
        from siamfast_model import Engine

        return Engine(self.weights, self.device, self.precision)

    def to_flags(self) -> list[str]:
        return [f"--{name}={value}" for name, value in self._asdict().items() if value]


def load_detector(args: argparse.Namespace) -> "Detector":
    from siamfast_detect import DEFAULT_MODEL, Detector

    return Detector(args.detector or DEFAULT_MODEL, args.classes, args.device)


@contextmanager
def open_backend(
    args: argparse.Namespace, warm_up: bool = False, needs_server: bool = False
) -> Iterator[SessionFactory]:
    """Yield a session factory. With `needs_server` and no --server, start a local server."""
    model, address, token = ModelChoice.from_args(args), args.server, None
    with ExitStack() as stack:
        if address is not None:
            if model != ModelChoice():
                raise InvalidInput(
                    "with --server, the server chooses --weights, --device and --precision"
                )
            token = os.environ.get("SIAMFAST_TOKEN") or None
        elif args.tls or args.tls_ca or args.encoding:
            raise InvalidInput("--tls, --tls-ca and --encoding need --server")
        elif needs_server:
            from siamfast_cli.local_server import run_local_server

            address = stack.enter_context(run_local_server(model)).address
        else:
            from siamfast_model import Tracker

            engine = model.load()
            if warm_up:
                engine.warm_up()
            yield lambda _: nullcontext(Tracker(engine=engine))
            return
        from siamfast_client import Client, Tls

        tls = Tls(ca=args.tls_ca) if args.tls_ca else args.tls
        with Client(address, encoding=args.encoding or "auto", token=token, tls=tls) as client:
            yield lambda drop_late: client.session(drop_late=drop_late)
