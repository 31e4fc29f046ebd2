"""`siamfast outline`: model-labelled masks for training objects that have only boxes."""

import argparse
from pathlib import Path

from siamfast_core.devices import select_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", type=Path, help="a directory of images in COCO's format, or of clips"
    )
    parser.add_argument("output", type=Path, help="a new directory, in COCO's format")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")


def run(args: argparse.Namespace) -> int:
    # Imported here, so that --help needs no optional package.
    import torch

    from siamfast_model.training.data.outlining import generate_outlines

    object_count = generate_outlines(
        args.source, args.output, torch.device(str(select_device(args.device)))
    )
    print(f"Outlined {object_count} objects in {args.output}")
    return 0
