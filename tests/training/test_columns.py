"""What a run prints for people, and that programs never get it."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.errors import InputError
from hvdtrain.terminal import LOG_STYLE, wants_columns
from hvdtrain.training.observers.terminal import Columns
from tests import jobs

SHARES = st.floats(0, 1)
PLACE = {"step": st.integers(0, 9_999_999), "epoch": st.floats(0, 9999), "seconds": st.floats(0, 999 * 3600)}
SCORES = {"loss": st.none() | st.floats(0, 1e38) | st.just(float("inf")), "top1": SHARES, "top5": SHARES}
STEP = {
    "kind": st.just("train"),
    "image_size": st.lists(st.integers(1, 999), min_size=2, max_size=2),
    "lr": st.just(0) | st.floats(1e-12, 1e6),
    "images_per_second": st.floats(0, 9e6),
    "input_wait": SHARES,
}
RESULT = st.fixed_dictionaries(SCORES | {"balanced_top1": SHARES}, optional={"map": SHARES})
OTHERS = {"raw": RESULT, "sets": st.dictionaries(st.text("abc", min_size=1, max_size=30), RESULT, max_size=2)}
EVALUATION = st.builds(dict.__or__, RESULT, st.fixed_dictionaries(PLACE | {"kind": st.just("eval")}, optional=OTHERS))


@given(st.lists(st.fixed_dictionaries(PLACE | SCORES | STEP) | EVALUATION, min_size=1, max_size=30))
def test_every_value_ends_under_its_title_and_fits_the_screen(records):
    columns = Columns()
    header, *rows = "\n".join(map(columns.text, records)).splitlines()
    ends = {word[0]: word.end() for word in re.finditer(r"\S+", header)}
    for row in rows:
        own = {word.end() for word in re.finditer(r"\S+", row)}
        assert {ends[it] for it in ("step", "epoch", "time", "rate", "loss", "top-1", "top-5")} <= own
        assert len(row) <= 80


def test_an_evaluation_shows_what_top_1_hides():
    scores = {"loss": 0.5, "top1": 0.82, "top5": 1, "balanced_top1": 0.55}
    record = {"kind": "eval", "step": 40, "epoch": 2, "seconds": 61, **scores, "raw": scores | {"top1": 0.55}}
    assert [" ".join(row.split()) for row in Columns().text(record).splitlines()[1:]] == [
        "40 2.00 0:01:01 evaluation 0.500 82.00% 100.00% bal. 55.00%",
        "40 2.00 0:01:01 raw weights 0.500 55.00% 100.00%",
    ]


def test_the_variable_decides(monkeypatch):
    monkeypatch.setenv(LOG_STYLE, "columns")
    assert wants_columns(sys.stdout)
    monkeypatch.setenv(LOG_STYLE, "colums")
    with pytest.raises(InputError, match="columns or lines"):
        wants_columns(sys.stdout)


def on_a_terminal(command, is_piped):
    """Standard output, and with it standard error unless the first goes to a pipe."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"PYTHONPATH": str(jobs.ROOT)}
    output = subprocess.PIPE if is_piped else theirs
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=theirs, env=environment) as job:
        os.close(theirs)
        screen = b""
        with suppress(OSError), os.fdopen(ours, "rb", 0) as terminal:  # reading fails once the job has closed its end
            while chunk := terminal.read(4096):
                screen += chunk
        assert job.wait() == 0, screen.decode()
        return (job.stdout.read() if is_piped else screen).decode()


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("ranks", "is_piped"),
    [(1, False), pytest.param(2, True, marks=pytest.mark.slow), pytest.param(2, False, marks=pytest.mark.long)],
)
def test_only_a_terminal_gets_columns(tmp_path, ranks, is_piped):
    """Open MPI gives its ranks a terminal in either case."""
    flags = ["--strategy", "mlp-synthetic", "--log_dir", tmp_path, "--max_steps", "2", "--display_every", "1"]
    launch = ["launch", "-np", str(ranks), "--"] if ranks > 1 else []
    printed = on_a_terminal([sys.executable, "-m", "hvdtrain", *launch, *flags], is_piped)
    logged = re.findall("Log @.*", (tmp_path / "hvd_train.txt").read_text())
    assert len(logged) == 2 and re.findall("Log @[^\r\n]*", printed) == (logged if is_piped else [])
    assert bool(re.search(r"step +epoch +time", printed)) != is_piped
