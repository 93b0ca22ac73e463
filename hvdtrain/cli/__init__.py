"""The command line: parses the arguments, calls the package and prints the results."""

import importlib
import io
import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from types import ModuleType
from typing import NamedTuple

from hvdtrain.cli.parser import Parser
from hvdtrain.cluster.environment import launched_rank, launched_size
from hvdtrain.errors import ERROR_PREFIX, EXIT_DONE, EXIT_FAILED, HvdtrainError, InputError, did_you_mean
from hvdtrain.signals import noting_stop_signals
from hvdtrain.terminal import say
from hvdtrain.version import VERSION


class Command(NamedTuple):
    summary: str
    example: str


COMMANDS = {
    "train": Command("Train or resume a run (the default command)", "--data_dir data --log_dir runs/first"),
    "finetune": Command("Train a classifier from a folder of photos", "photos --log_dir runs/first --budget 5m"),
    "tune": Command("Write a table for a time budget", "--data_dir data --budget 20m --out table.yaml"),
    "plan": Command("Show a table's phases, steps and learning rates", "--strategy imagenet-21ep --np 8 --lr_at 0,625"),
    "prepare": Command("Turn a data set into training shards", "downloads/imagenet data --sizes 160,320"),
    "inspect": Command("Describe, verify or preview a data set", "data --verify"),
    "launch": Command("Start and supervise the ranks", "-np 8 -- --data_dir data --log_dir runs/first"),
    "status": Command("Say whether a run is running, stalled, stopped, failed or done", "runs/first"),
    "eval": Command("Score checkpoints or a pretrained model", "runs/first --checkpoint best"),
    "predict": Command("Classify image files", "runs/first photo.jpg --top_k 3"),
    "embed": Command("Write a model's features for images", "runs/first photos --out features.npz"),
    "audit": Command("Find wrong labels and near copies", "photos --out audit"),
    "import-args": Command("Turn timm's args.yaml into a table", "args.yaml --np 8 --out table.yaml"),
    "export": Command("Write a model for TensorFlow Serving, ONNX, timm or transformers", "runs/first served"),
    "report": Command("Write an HTML page about runs", "runs/first runs/second --out report.html"),
    "setup": Command("Build Horovod for this environment", "--gpu"),
    "doctor": Command("Check the installation with a real allreduce", "-np 2"),
    "demo": Command("Train on a small real data set", "--dir hvdtrain-demo"),
    "bench": Command("Measure input, compute and allreduce for a table", "--data_dir data --out speeds.json"),
}

_STOPPABLE = ("train", "tune", "finetune")  # these commands handle a signal by stopping cleanly
_PEER_ERROR_DELAY_SECONDS = 5


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name may not be encodable in this locale
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv), exits_next=argv is None)
    except HvdtrainError as error:
        if launched_rank() > 0:
            # Rank 0 most likely has the same error. Waiting lets rank 0 print it once, and the launcher then kills this
            # rank.
            time.sleep(_PEER_ERROR_DELAY_SECONDS)
        say(f"{ERROR_PREFIX}{error}")
        if launched_size() > 1:
            os._exit(error.exit_code)  # finalising MPI would wait for ranks that are waiting for this one
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # otherwise the flush at exit would fail too
        return 128 + signal.SIGPIPE
    except Exception:
        if launched_size() > 1:
            traceback.print_exc()
            os._exit(EXIT_FAILED)
        raise


def _dispatch(words: list[str], exits_next: bool) -> int:
    if words[:1] == ["--version"]:
        print(f"hvdtrain {VERSION}")
        return EXIT_DONE
    if words[:1] in (["-h"], ["--help"]):
        print("usage: hvdtrain [COMMAND] [FLAGS]\n")
        print("\n".join(f"  {name:<13}{command.summary}" for name, command in COMMANDS.items()))
        print("\n`hvdtrain COMMAND --help` lists a command's flags, with an example.")
        return EXIT_DONE
    name = words.pop(0) if words and not words[0].startswith("-") else "train"
    if name not in COMMANDS:
        raise InputError(f"unknown command {name!r}.{did_you_mean(name, COMMANDS)} See `hvdtrain --help`.")
    with noting_stop_signals(then_ignore=exits_next) if name in _STOPPABLE else nullcontext():
        return int(_module(name).run(parser_for(name).parse(words)))


def parser_for(name: str) -> Parser:
    parser = Parser(f"hvdtrain {name}", _module(name).__doc__)
    parser.epilog = f"example:\n  hvdtrain {name} {COMMANDS[name].example}"
    _module(name).add_arguments(parser)
    return parser


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"hvdtrain.cli.commands.{name.replace('-', '_')}")
