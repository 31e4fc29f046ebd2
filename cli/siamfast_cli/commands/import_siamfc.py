"""`siamfast import-siamfc`: convert a SiamFC checkpoint to a SiamMT weights file."""

import argparse
from pathlib import Path

from siamfast_cli.arguments import create_path_parser


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="such as siamfc_alexnet_e50.pth")
    parser.add_argument("output", type=create_path_parser(".safetensors"), help="the weights file")


def run(args: argparse.Namespace) -> int:
    # Imported here, so that --help needs no optional package.
    from siamfast_model.modeling.architectures.roi.siamfc import read_siamfc
    from siamfast_model.weights.files import load_weights, save_weights

    network, settings = read_siamfc(args.checkpoint), load_weights("siammt").settings
    save_weights(args.output, network, settings)
    print(args.output)
    return 0
