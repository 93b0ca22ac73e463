import json
import time

import pytest

from hvdtrain.engine.step import Step
from hvdtrain.input.loader import Loader
from tests import jobs


@pytest.mark.slow
@pytest.mark.ranks
def test_plan_predicts_from_what_bench_measured(cli, tiny_data, tmp_path):
    table = jobs.write_table(tmp_path, jobs.small_table())
    file = tmp_path / "speeds.json"
    jobs.Job(["bench", "--strategy", table, "--data_dir", tiny_data, "--seconds", 0.1, "--out", file], ranks=2).finish()
    speeds = json.loads(file.read_text())
    first, second = speeds["phases"]
    assert [(it["image_size"], it["global_batch"]) for it in (first, second)] == [([12, 12], 30), ([16, 16], 18)]
    assert first["allreduce"] > 0 and first["images_per_second"] == pytest.approx(30 / first["together"])

    forecast = json.loads(cli("plan", "--strategy", table, "--bench", file, "--price", 36, "--json"))["forecast"]
    expected = speeds["startup_seconds"] + 10 * first["together"] + 8 * second["together"] + 3 * speeds["eval_seconds"]
    assert (forecast["seconds"], forecast["cost"]) == pytest.approx((expected, expected / 100))
    assert "did not measure" in cli("plan", "--strategy", table, "--bench", file, "--batch_size", 2, expect=2)
    assert (speeds["hosts"], speeds["slices"]) == (1, 6)
    flags = ["plan", "--strategy", table, "--bench", file, "--np", 6]
    assert "--network_gbps" in cli(*flags, expect=2)
    assert "modelled for 6 rank(s) from a measurement on 2" in cli(*flags, "--network_gbps", 25)


@pytest.mark.parametrize("part", ["input", "compute"])
def test_bench_finds_the_part_that_was_slowed(cli, tiny_data, tmp_path, monkeypatch, part):
    owner, name = (Loader, "load") if part == "input" else (Step, "local_sums")
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: time.sleep(0.3) or original(*arguments))
    phase = {"epoch": [0, 1], "lr": 0.1, "batch_size": 5, "image_size": 12}
    table = jobs.write_table(tmp_path, jobs.small_table(ranks=1, phases=[phase]))
    flags = ["--data_dir", tiny_data, "--seconds", 0.01, "--json"]
    (found,) = json.loads(cli("bench", "--strategy", table, *flags))["phases"]
    assert found["bottleneck"] == part
