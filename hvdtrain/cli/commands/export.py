"""Write a float32 model for serving.

The savedmodel format writes a model for TensorFlow Serving, and .keras files, to the next numbered folder of OUT_DIR.
The onnx format writes OUT_DIR/model.onnx, and puts the crop, image size and class names in preprocessing.json.
The timm and transformers formats write a folder that the library loads as its own.
"""

import argparse
import signal
import sys

from hvdtrain.cli import flags
from hvdtrain.errors import EXIT_DONE
from hvdtrain.flags import path
from hvdtrain.runs.options import DeviceOptions
from hvdtrain.serving.calls import export
from hvdtrain.serving.options import ExportOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", type=path, metavar="RUN", help="a run's --log_dir, or a checkpoint")
    parser.add_argument(
        "out_dir", nargs="?", type=path, metavar="OUT_DIR", help="the folder to write to (default: RUN/export)"
    )
    flags.add_flags(parser, ExportOptions)


def run(args: argparse.Namespace) -> int:
    if args.pretrained and not args.out_dir:
        args.run, args.out_dir = None, args.run
    # Treat a scheduler's SIGTERM like Ctrl-C, so that the export removes its partly written files.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        print(export(flags.options_from(args, ExportOptions), args.out_dir, DeviceOptions("cpu")))
    finally:
        signal.signal(signal.SIGTERM, before)
    return EXIT_DONE
