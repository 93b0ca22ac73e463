import json

import pytest

from tests import jobs


@pytest.mark.ranks
def test_plan_predicts_from_what_bench_measured(cli, tiny_data, tmp_path):
    table, file = jobs.write_table(tmp_path, jobs.small_table()), tmp_path / "speeds.json"
    jobs.Job(["bench", "--strategy", table, "--data_dir", tiny_data, "--seconds", 0.1, "--out", file], ranks=2).finish()
    speeds = json.loads(file.read_text())
    first, second = speeds["phases"]
    assert first[first["bottleneck"]] == max(first["input"], first["compute"], first["allreduce"])

    forecast = json.loads(cli("plan", "--strategy", table, "--bench", file, "--price", 36, "--json"))["forecast"]
    expected = speeds["startup_seconds"] + 10 * first["together"] + 8 * second["together"] + 3 * speeds["eval_seconds"]
    assert (forecast["seconds"], forecast["cost"]) == pytest.approx((expected, expected / 100))
    assert "did not measure" in cli("plan", "--strategy", table, "--bench", file, "--batch_size", 2, expect=2)
    assert "on 2 rank(s)" in cli("plan", "--strategy", table, "--bench", file, "--np", 3, expect=2)
