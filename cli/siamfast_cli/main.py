"""The `siamfast` command. It imports only the selected subcommand's module."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Callable
from importlib.metadata import version

from siamfast_core.errors import SiamFastError

COMMANDS = {
    "serve": "run the gRPC server",
    "track": "track objects in video files, directories of images or camera streams",
    "eval": "evaluate the tracker on labelled sequences",
    "bench": "measure throughput, latency and memory",
    "train": "train weights from a recipe",
    "outline": "add model-labelled masks to training data",
    "import-siamfc": "convert a SiamFC checkpoint to a SiamMT weights file",
    "demo": "start a server, track through the SDK and write an annotated video",
}
"""The summary of each subcommand, which is a module of `siamfast_cli.commands`."""
EXTRA_BY_MODULE = {
    "grpc_health": "cpu",
    "grpc_reflection": "cpu",
    "msgspec": "cpu",
    "onnxruntime": "cpu",
    "platformdirs": "cpu",
    "prometheus_client": "cpu",
    "pydantic": "cpu",
    "pydantic_settings": "cpu",
    "pythonjsonlogger": "cpu",
    "safetensors": "cpu",
    "scipy": "cpu",
    "tabulate": "cpu",
    "onnx": "server",
    "onnxscript": "server",
    "torch": "server",
    "huggingface_hub": "train",
    "transformers": "detect",
    "matplotlib": "bench",
    "psutil": "bench",
    "pycocotools": "eval",
}
INSTALL_COMMANDS = {
    **{module: f'pip install ".[{extra}]"' for module, extra in EXTRA_BY_MODULE.items()},
    # These require opencv-python, which would overwrite the files of opencv-python-headless.
    "trackeval": 'pip install ".[eval]" && pip install --no-deps trackeval==1.3.0',
    "trackers": "make setup",
}
USAGE_ERROR_EXIT_CODE = 2
INTERRUPTED_EXIT_CODE = 130


def _describe_missing_module(error: ModuleNotFoundError) -> str:
    """Return how to install an optional module. Raise `error` for any other module."""
    module = (error.name or "").partition(".")[0]
    if module not in INSTALL_COMMANDS:
        raise error
    return f"{module} is not installed: in a checkout of SiamFAST, run {INSTALL_COMMANDS[module]}"


def _run_command(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("siamfast", description="Multi-object visual tracking.")
    parser.add_argument("--version", action="version", version=f"siamfast {version('siamfast')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            module = importlib.import_module(f"siamfast_cli.commands.{name.replace('-', '_')}")
            module.add_arguments(subparser)
    args = parser.parse_args(argv)
    return int(module.run(args))


def run_script(script: Callable[[], int]) -> int:
    """Run `script` and return its exit code. Print a user error as one line on stderr."""
    try:
        return script()
    except SiamFastError as error:
        message = " ".join(str(error).splitlines())
    except ModuleNotFoundError as error:
        message = _describe_missing_module(error)
    except BrokenPipeError:
        # The reader closed the pipe. Redirect stdout so that the flush at exit does not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return INTERRUPTED_EXIT_CODE
    print(f"siamfast: error: {message}", file=sys.stderr)
    return USAGE_ERROR_EXIT_CODE


def main(argv: list[str] | None = None) -> int:
    logging.basicConfig(format="siamfast: %(message)s")
    return run_script(lambda: _run_command(sys.argv[1:] if argv is None else argv))
