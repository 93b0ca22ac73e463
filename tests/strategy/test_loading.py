import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain import InputError
from hvdtrain.strategy.loading import build_table, load_table
from hvdtrain.strategy.syntax import parse

TABLE = """\
ranks: 2
phases:
  - {epoch: [0, 2], lr: [0.001, 0.05], lr_method: linear, batch_size: 10, image_size: 32}
  - epoch: [2, 4]
    lr: [0.05, 0.0001]
    lr_method: exp
    batch_size: 20
    image_size: [48, 64]
"""
AS_PYTHON = """\
# from our script
strategy = dict(ranks=2, phases=[
\t{'epoch': (0, 2), 'lr': [1e-3, 5e-2], 'lr_method': 'linear', 'batch_size': 10, 'image_size': (32, 32)},
\t{"epoch": [2, 4], "lr": [.05, 1E-4], "lr_method": "EXP", "batch_size": "20", "image_size": "48x64"},
])
"""


@pytest.mark.parametrize(
    "content",
    [
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.encode("utf-16"),
        ("# caf\u00e9\n---\n" + TABLE + "...\n").encode("cp1252"),
        TABLE.replace("batch_size", "Batch-Size").replace("linear", "\u201cLinear\u201d").encode(),
        TABLE.replace(": ", ":\u00a0").replace("    ", "\t").encode(),
        TABLE.replace("- {", "- &first {").replace("- epoch", "- <<: *first\n    epoch").encode(),
        f"```yaml\n{TABLE}```\n".encode(),
        AS_PYTHON.encode(),
    ],
)
def test_other_spellings_give_the_same_table(tmp_path, content):
    (tmp_path / "table").write_bytes(content)
    assert load_table(tmp_path / "table").to_json() == build_table(parse(TABLE, "clean")).to_json()


def test_what_is_left_out():
    table = build_table(parse(TABLE, "t"))
    assert (table.model, table.momentum, table.weight_decay, table.loss_scale) == ("resnet50", 0.9, 2e-4, 256)
    assert (table.eval.image_size, table.eval.data_dir, table.eval.prefix) == ((48, 64), "160", "validation")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epoch: [2, 4]", "epoch: [3, 4]", r"t.yaml:4: .*gap"),
        ("epoch: [2, 4]", "epoch: [1, 4]", r"t.yaml:4: .*overlaps"),
        ("epoch: [0, 2]", "epoch: [1, 2]", r"t.yaml:3: .*Start at 0"),
        ("epoch: [2, 4]", "epoch: [2, 2.001]", r"t.yaml:4: phase 2 has no steps"),
        ("batch_size: 20", "batchsize: 20", r"t.yaml:7: phase 2: unknown key 'batchsize'. Did you mean batch_size"),
        ("batch_size: 20", "batch_size: 20\n    batch_size: 30", r"t.yaml:8: batch_size is given twice"),
        ("batch_size: 20", "batch_size: true", r"t.yaml:7: phase 2: batch_size is True"),
        ("batch_size: 20", "batch_size: 20.5", r"t.yaml:7: phase 2: batch_size"),
        ("    image_size: [48, 64]\n", "", r"t.yaml:4: phase 2: image_size is missing"),
        ("0.0001]", "0]", r"t.yaml:4: .*exp rate cannot start or end at zero"),
        ("0.0001]", "-1]", r"t.yaml:5: phase 2: lr is -1"),
        ("0.0001]", ".nan]", r"t.yaml:5: phase 2: lr .*finite"),
        ("[0.05, 0.0001]", "[0,05, 0,0001]", r"t.yaml:5: phase 2: lr"),
        ("lr_method: exp", "lr_method: cosin", r"t.yaml:6: .*Did you mean cosine"),
        ("lr_method: exp", "lr_method: constant", r"t.yaml:4: .*takes one lr"),
        ("ranks: 2", "mixup: 0.2", r"t.yaml:1: .*belongs in a phase"),
        ("ranks: 2", "every_phase:\n  mixup: 9", r"t.yaml:2: phase 1: mixup"),
        ("ranks: 2", "format: 2", r"t.yaml:1: .*newer hvdtrain"),
        ("[48, 64]", "[48, 64", r"t.yaml:9: is not valid YAML"),
    ],
)
def test_refusals_name_file_and_line(cli, tmp_path, old, new, message):
    (tmp_path / "t.yaml").write_text(TABLE.replace(old, new))
    error = cli("plan", "--strategy", tmp_path / "t.yaml", "--train_images", 1000, expect=2)
    with pytest.raises(InputError, match=message):
        raise InputError(error)


def test_a_python_table_is_never_executed(tmp_path):
    with pytest.raises(InputError, match=r"t:1: .*never executed"):
        parse(f"x = [open({str(tmp_path / 'made')!r}, 'w')]", "t")
    assert not (tmp_path / "made").exists()


def test_an_alias_bomb_is_refused():
    lines = ["a0: &a0 [1, 1, 1, 1, 1, 1, 1, 1, 1]"] + [f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]" for n in range(1, 12)]
    with pytest.raises(InputError, match="over 100,000 values"):
        parse("\n".join(lines), "t")


@given(st.integers(0, len(TABLE)), st.integers(0, 12), st.text(":[]{},-&*!'\"#\n a1.", max_size=4))
def test_any_slip_of_the_hand_gives_a_table_or_a_message(position, removed, typed):
    try:
        assert build_table(parse(TABLE[:position] + typed + TABLE[position + removed :], "slip.yaml")).phases
    except InputError as error:
        assert str(error).startswith("slip.yaml")
