import hashlib
import json
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain import InputError
from hvdtrain.runs.checkpoint import FILES, Checkpoint, RunState, weights_sha256
from hvdtrain.runs.checkpoint_store import CheckpointStore, open_checkpoints
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.logs import metrics_line, rewind_logs, text_line
from hvdtrain.runs.records import TAIL_BYTES, LogTail, read_records


def checkpoint_at(step, best=None):
    state = RunState(0.0, {}, {}, {}, 1, [1], step=step, best=best and {"step": best})
    return Checkpoint(state, {"model/w": np.full((2, 3), step, np.float32)}, '{"step": 0}\n')


def test_the_last_ones_and_the_best_are_kept(tmp_path):
    store = CheckpointStore(tmp_path)
    for step in (1, 2, 3, 4, 5, 5):
        folder = store.add(checkpoint_at(step, best=2), keep=2)
    assert sorted(path.name for path in store.path.iterdir()) == ["step-00000002", "step-00000004", "step-00000005.1"]
    assert next(open_checkpoints(tmp_path, "best")).tensors["model/w"][0, 0] == 2
    assert subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=folder).returncode == 0


@given(st.sampled_from(FILES), st.sampled_from(["flip", "cut", "delete"]), st.floats(0, 0.999), st.integers(0, 7))
def test_any_damage_is_noticed(tmp_path_factory, name, damage, where, bit):
    store = CheckpointStore(tmp_path_factory.mktemp("run"))
    store.add(checkpoint_at(1), keep=0)
    file = store.add(checkpoint_at(2), keep=0) / name
    content = bytearray(file.read_bytes())
    at = int(where * len(content))
    content[at] ^= 1 << bit
    file.unlink() if damage == "delete" else file.write_bytes(content if damage == "flip" else content[:at])
    found, problems = store.newest_whole()
    assert found.state.step == 1 and "step-00000002" in problems[0]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda state: "{", "is not JSON"),
        (lambda state: "[]", "valid dictionary"),
        (lambda state: json.dumps(state | {"step": "many"}), "step"),
        (lambda state: json.dumps(state | {"best": {"top1": 1}}), "best.step"),
        (lambda state: json.dumps({key: state[key] for key in state if key != "splits"}), "splits"),
    ],
)
def test_an_edited_state_is_refused_with_its_key(tmp_path, edit, cause):
    folder = CheckpointStore(tmp_path).add(checkpoint_at(1), keep=0)
    (folder / "state.json").write_text(edit(json.loads((folder / "state.json").read_text())))
    subprocess.run("sha256sum tensors.safetensors state.json metrics.jsonl > SHA256SUMS", shell=True, cwd=folder)
    with pytest.raises(InputError, match=f"state.json: .*{cause}"):
        next(open_checkpoints(tmp_path))


def test_a_newer_format_is_refused_not_skipped(tmp_path):
    folder = CheckpointStore(tmp_path).add(checkpoint_at(1), keep=0)
    (folder / "state.json").write_text(content := json.dumps({"format": 99}))
    (folder / "SHA256SUMS").write_text(f"{hashlib.sha256(content.encode()).hexdigest()}  state.json\n")
    with pytest.raises(InputError, match="needs a newer hvdtrain"):
        CheckpointStore(tmp_path).newest_whole()


def test_the_hash_covers_names_shapes_and_values_but_not_order():
    zeros = np.zeros(6, np.float32)
    assert weights_sha256({"a": zeros, "b": zeros + 1}) == weights_sha256({"b": zeros + 1, "a": zeros})
    assert (
        len(set(map(weights_sha256, [{"a": zeros}, {"b": zeros}, {"a": zeros.reshape(2, 3)}, {"a": zeros + 1}]))) == 4
    )


def test_logs_are_rewound_and_restored(tmp_path):
    scores = {"kind": "eval", "top1": 0.15146, "top5": 0.3396, "loss": 4.59, "time": "2019-01-07 23:27:29"}
    scores |= {"epoch": 1, "seconds": 60}
    first, second, third = ({**scores, "number": number, "step": 625 * number} for number in (1, 2, 3))
    line = "Log @eval: count@    1 step@  625 top1@15.146 top5@ 33.96 loss@  4.59 time@2019-01-07 23:27:29"
    folder = RunFolder(tmp_path)
    folder.text_log.write_text(f"started\n{line}\n{text_line(third)}\nLog @ev")
    rewind_logs(folder, [first, second])
    assert folder.text_log.read_text().splitlines() == ["started", line, text_line(second)]
    assert folder.read_metrics() == [first, second]


@pytest.mark.parametrize("name", ["summary.json", "checkpoints/step-12/state.json"])
def test_another_programs_files_are_not_overwritten(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="hvdtrain did not write"):
        RunFolder(tmp_path).claim()


def test_a_checkpoint_holds_only_the_end_of_a_long_log_and_rewinding_keeps_the_rest(tmp_path):
    records = [{"kind": "samples", "step": step // 2, "indices": [step] * 10_000} for step in range(100)]
    tail = LogTail()
    for record in records[:90]:
        tail.add(record["step"], metrics_line(record))
    assert TAIL_BYTES / 2 < len(tail.text()) <= TAIL_BYTES
    folder = RunFolder(tmp_path)
    folder.metrics.write_text("".join(map(metrics_line, records)))
    rewind_logs(folder, list(read_records(tail.text().splitlines(keepends=True), "the tail")))
    assert folder.read_metrics() == records[:90]


@pytest.mark.parametrize("line", ['{"step": 1, "note": "mine"}', "", "[1, 2]", '{"kind": ["x"]}', '{"kind": "gpu"}'])
def test_lines_of_other_programs_in_the_metrics_are_passed_over(tmp_path, line):
    record = {"kind": "samples", "step": 0, "indices": [1]}
    RunFolder(tmp_path).metrics.write_text(f"{line}\n{metrics_line(record)}")
    assert RunFolder(tmp_path).read_metrics() == [record]


@pytest.mark.parametrize(
    ("line", "cause"), [('{"kind": "eval", "step": 3}', "epoch: Field required"), ("<<<<<<< HEAD", "is not JSON")]
)
def test_a_damaged_record_is_refused_with_its_line(tmp_path, line, cause):
    RunFolder(tmp_path).metrics.write_text(f"\n{line}\n")
    with pytest.raises(InputError, match=f"metrics.jsonl:2: {cause}"):
        RunFolder(tmp_path).read_metrics()
