"""`siamfast serve`: one flag for each server setting."""

import argparse
from dataclasses import fields

from siamfast_server.config import ServerConfig, get_flag_name

_METAVARS: dict[object, str] = {bool: "BOOL", int: "N", float: "SECONDS", str: "TEXT"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each flag is also an environment variable: --max-targets is SIAMFAST_MAX_TARGETS."
    )
    for setting in fields(ServerConfig):
        is_switch = setting.type is bool
        default_text = f" (default: {setting.default})" if setting.default else ""
        parser.add_argument(
            get_flag_name(setting.name),
            default=argparse.SUPPRESS,
            nargs="?" if is_switch else None,
            const=is_switch or None,
            metavar=_METAVARS[setting.type],
            help=setting.metadata["help"] + default_text,
        )


def run(args: argparse.Namespace) -> int:
    # Imported here, so that --help needs no extra and an invalid setting is reported quickly.
    from siamfast_server.config_loader import load_config

    config = load_config(vars(args))

    from siamfast_server.process import run_server

    run_server(config)
    return 0
