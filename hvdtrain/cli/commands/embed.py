"""Write a model's features for images: `embed RUN IMAGES --out FILE.npz`, or `embed --pretrained NAME IMAGES ...`.

IMAGES are files, folders or one prepared set. FILE.npz holds the arrays `paths` and `embeddings`. Under mpirun or
horovodrun, the ranks share the work. A file that cannot be read is reported and left out, and the exit code is then 2.
"""

import argparse

from hvdtrain.cli import flags
from hvdtrain.cli.commands.predict import add_run_and_images, split_off_run
from hvdtrain.cli.output import print_json
from hvdtrain.cluster.environment import launched_rank
from hvdtrain.errors import EXIT_DONE, InputError
from hvdtrain.serving.calls import embed
from hvdtrain.serving.options import EmbedOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_and_images(parser)
    flags.add_flags(parser, EmbedOptions, flags.JsonOption)


def run(args: argparse.Namespace) -> int:
    split_off_run(args)
    result = embed(flags.options_from(args, EmbedOptions), args.paths)
    if launched_rank() > 0:
        return EXIT_DONE
    if args.json:
        print_json(result)
    else:
        print(f"{result['out']}: {result['count']:,} embeddings of {result['width']:,} numbers", flush=True)
    if errors := result["errors"]:
        raise InputError(f"{len(errors)} file(s) could not be read, and were left out:\n" + "\n".join(errors))
    return EXIT_DONE
