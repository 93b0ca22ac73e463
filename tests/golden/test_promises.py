"""Everything that programs may rely on, one line each in promises.txt. A line is never removed.

What is new is promised once it is on main: HVDTRAIN_ADD_GOLDEN=1 adds it.
"""

import contextlib
import inspect
import io
import json
import os
import re
from pathlib import Path

import pytest

import hvdtrain
from hvdtrain.cli import main
from tests.jobs import small_table, write_table

FILE = Path(__file__).with_name("promises.txt")
# Their keys are data, not fields.
MAPPINGS = {"lr_at", "splits", "imbalance", "per_class", "model_options"}


def output_of(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        assert main(list(map(str, words))) == 0
    return output.getvalue()


def fields(name, value):
    if isinstance(value, list):
        return {line for item in value for line in fields(name, item)}
    if not isinstance(value, dict) or name.rpartition(".")[2] in MAPPINGS:
        return set()
    return {line for key, inner in value.items() for line in {f"{name}.{key}", *fields(f"{name}.{key}", inner)}}


def command_line():
    for command in re.findall(r"^  ([a-z]+) +[A-Z]", output_of("--help"), re.MULTILINE):
        yield f"command {command}"
        for line in re.findall(r"^  (-\S.*?)(?:  |$)", output_of(command, "--help"), re.MULTILINE):
            for flag in re.findall(r"(?:^|, )(--?[\w-]+)", line):
                yield f"flag {command} {flag}"
                for choices in re.findall(r"\{(.*?)\}", line):
                    yield from (f"flag {command} {flag} {choice}" for choice in choices.split(","))


def python_names():
    for name in hvdtrain.__all__:
        yield f"python {name}"
        if inspect.isfunction(value := getattr(hvdtrain, name)):
            for position, argument in enumerate(inspect.signature(value).parameters.values()):
                if argument.kind is argument.POSITIONAL_OR_KEYWORD:
                    yield f"python {name} argument {position} {argument.name}"


def outputs(data, folder):
    run = folder / "run"
    source = data.parent / "source"
    speeds = folder / "speeds.json"
    values = small_table(model="tests.user_models:without_dropout", every_phase={"data_dir": "24", "randaugment": {}})
    flags = ["--strategy", write_table(folder, values), "--data_dir", data]
    commands = {
        "train": [*flags, "--log_dir", run, "--log_samples", "--target_top1", 0, "--verbosity", 0],
        "bench": [*flags, "--seconds", 0.01, "--out", speeds],
        "plan": [*flags, "--bench", speeds, "--price", 1, "--lr_at", 0],
        "status": [run],
        "eval": [run, "--checkpoint", "all"],
        "predict": [run, next(source.rglob("*.png"))],
        "inspect": [source],
    }
    for command, words in commands.items():
        yield from fields(f"json {command}", json.loads(output_of(command, *words, "--json")))
    for record in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        yield from fields(f"metrics {record['kind']}", record)
    yield from fields("manifest ", json.loads((data / "manifest.json").read_text()))
    yield from fields("table ", json.loads((run / "strategy.json").read_text()))
    output_of("--strategy", "mlp-synthetic", "--log_dir", folder / "vectors", "--max_steps", 0)
    yield from fields("table ", json.loads((folder / "vectors/strategy.json").read_text()))


@pytest.fixture(scope="module")
def offered(tiny_data, tmp_path_factory):
    shipped = [f"shipped table {file.stem}" for file in (FILE.parents[2] / "pipelines").glob("*.yaml")]
    found = {*command_line(), *python_names(), *shipped, *outputs(tiny_data, tmp_path_factory.mktemp("promises"))}
    if os.environ.get("HVDTRAIN_ADD_GOLDEN"):
        FILE.write_text("".join(f"{line}\n" for line in sorted(found | set(FILE.read_text().splitlines()))))
    return found


def test_nothing_promised_has_gone(offered):
    assert sorted(set(FILE.read_text().splitlines()) - offered) == []


def test_nothing_is_offered_without_a_promise(offered):
    assert sorted(offered - set(FILE.read_text().splitlines())) == []
