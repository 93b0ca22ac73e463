"""A loss, an augmentation, a metric and a task from outside the package. The working ones are the manual's examples."""

import re
import sys

import numpy as np
import pytest
import tensorflow as tf
import yaml

import hvdtrain
from hvdtrain import InputError
from tests import jobs

PAGE = (jobs.ROOT / "docs" / "extending.md").read_text()
CODE = "\n\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))
LOSS, AUGMENT, METRIC, TASK = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL))
SMALL = {"model": "tests.user_models:without_dropout", "ranks": 2, "every_phase": {"data_dir": "24"}}
EXAMPLES = {"functions": SMALL | LOSS | METRIC | AUGMENT, "task": SMALL | METRIC | TASK | AUGMENT}


@pytest.fixture
def write_parts(tmp_path, monkeypatch):
    """Writes my_parts.py in the current folder. What it returns writes it again with other code."""

    def write(code):
        (tmp_path / "my_parts.py").write_text(code)
        monkeypatch.delitem(sys.modules, "my_parts", raising=False)

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.chdir(tmp_path)
    write(CODE)
    return write


@pytest.fixture
def train(tiny_data, tmp_path, write_parts):
    def train(table, name="run", **flags):
        return hvdtrain.train(table, data_dir=tiny_data, log_dir=tmp_path / name, verbosity=0, **flags)

    return train


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_run_resumes_exactly_with_xla_fp16_and_accumulation(train, tmp_path, example):
    table = EXAMPLES[example] | {"xla": True, "precision": "fp16"}
    table["phases"] = [phase | {"image_size": 16} for phase in table["phases"]]
    straight = train(table, "straight")
    train(table, "resumed", max_steps=3)
    assert train(table, "resumed")["weights_sha256"] == straight["weights_sha256"]
    assert straight["skipped_steps"] == 0
    assert straight["best"]["worst_recall"] == max(
        it["worst_recall"] for it in jobs.records(tmp_path / "straight", "eval")
    )


@pytest.mark.ranks
@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES)
def test_one_rank_and_two_learn_the_same(train, tiny_data, tmp_path, example):
    alone = train(EXAMPLES[example], "one")
    jobs.train(EXAMPLES[example], tiny_data, tmp_path / "two", "--input_workers", 1, ranks=2, cwd=tmp_path)
    one, two = (jobs.checkpoint(tmp_path / name).group("model") for name in ("one", "two"))
    for name, tensor in one.items():
        np.testing.assert_allclose(two[name], tensor, atol=1e-5, err_msg=name)
    assert jobs.summary(tmp_path / "two")["eval"] == pytest.approx(alone["eval"], abs=1e-4)


def test_each_part_takes_effect(train, tmp_path):
    def first_record(name, keys):
        train(SMALL | {"phases": LOSS["phases"]} | keys, name, max_steps=1)
        return jobs.records(tmp_path / name, "train")[0]

    plain = first_record("plain", {})
    task = first_record("task", TASK)
    assert task["loss"] == pytest.approx(plain["loss"] + 0.5 * task["distance"]) and task["distance"] > 0.5
    # Poly-1 adds one minus the label's mean probability, which Jensen's inequality bounds.
    assert 0.5 < first_record("loss", LOSS)["loss"] - plain["loss"] <= 1 - np.exp(-plain["loss"])
    assert first_record("augment", AUGMENT)["loss"] != plain["loss"]


def test_from_python_the_parts_are_objects(train, tmp_path):
    def accuracy(labels, probabilities):
        assert probabilities.shape == (101, 4) or len(labels) == 16  # the evaluation set, or the trial before step 0
        return np.mean(probabilities.argmax(axis=1) == labels)

    table = SMALL | {"phases": LOSS["phases"], "eval": {"metrics": [accuracy]}}
    builtin = train(table, "builtin")
    table |= {"loss": lambda targets, logits: tf.nn.softmax_cross_entropy_with_logits(targets, logits)}
    table["every_phase"] = SMALL["every_phase"] | {"augment": lambda image, rng: image}
    own = train(table, "own")
    assert own["eval"]["loss"] == pytest.approx(builtin["eval"]["loss"], abs=1e-5)
    assert own["eval"]["accuracy"] == pytest.approx(own["eval"]["top1"])


@pytest.mark.parametrize(
    ("example", "old", "new", "message"),
    [
        ("functions", "import hvdtrain", "import no_such_module", "my_parts:.*cannot be imported.*no_such_module"),
        ("functions", "+ (1 - right)", "[:, None] * targets", r"loss my_parts:poly_loss.*shape \(7, 4\), not \(7,\)"),
        ("functions", "(1 - right)", "tf.math.log(-right)", "loss my_parts:poly_loss: the loss is NaN"),
        ("functions", "    return image\n", "    return image / 255\n", "augment my_parts:cutout: returned float64"),
        ("functions", "= 128", "= np.random.randint(256)", "augment my_parts:cutout: gave two results"),
        ("functions", "return min(", "return list(", "metric my_parts:worst_recall: returned .* one number"),
        ("task", "weight=1.0", "factor=1.0", "task my_parts:Ordinal: raised TypeError.*weight"),
        ("task", '{"distance":', '{"lr":', "task my_parts:Ordinal.*'lr' has the name of a field"),
    ],
)
def test_a_wrong_part_is_refused_by_name_before_step_0(train, write_parts, tmp_path, example, old, new, message):
    assert CODE.count(old) == 1
    write_parts(CODE.replace(old, new))
    with pytest.raises(InputError, match=message):
        train(EXAMPLES[example])
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_an_edited_part_does_not_resume_and_a_reformatted_one_does(train, write_parts):
    train(EXAMPLES["functions"], max_steps=1)
    for old, new, part in [("(1 - right)", "(2 - right)", "loss"), ("= 128", "= 0", "augment")]:
        write_parts(CODE.replace(old, new))
        with pytest.raises(InputError, match=f"{part} my_parts:.* no longer computes what it did"):
            train(EXAMPLES["functions"])
    write_parts(CODE.replace("right", "probability"))
    assert train(EXAMPLES["functions"], max_steps=2)["step"] == 2


@pytest.mark.ranks
def test_eval_runs_a_stored_metric_only_if_the_user_names_it(train, tmp_path):
    expected = train(SMALL | METRIC)["eval"]["worst_recall"]
    for trusted, wanted in (("", None), ("my_parts", expected)):
        job = jobs.Job(
            ["eval", "run", "--json"], cwd=tmp_path, env={"HVDTRAIN_TRUSTED_CODE": f"tests.user_models,{trusted}"}
        )
        job.finish()
        found = re.search(r'"worst_recall": ([\d.]+)', job.output)
        assert (found and float(found[1])) == wanted


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizer": "lamb", "momentum": 0.8}, "momentum would be ignored: lamb takes only"),
        ({"adam_epsilon": 0.1}, "adam_epsilon would be ignored"),
        ({"focal_gamma": 1}, "focal_gamma would be ignored"),
        ({"task": "my_parts:Ordinal", "label_smoothing": 0.1}, "label_smoothing would be ignored"),
        ({"task": "my_parts:Ordinal", "every_phase": {"mixup": 0.2}}, "mixup would be ignored"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        hvdtrain.plan(jobs.small_table(**keys))


def test_lamb_refuses_the_momentum_flag():
    with pytest.raises(InputError, match="--mom does not apply"):
        hvdtrain.plan(jobs.small_table(optimizer="lamb"), mom=0.8)
