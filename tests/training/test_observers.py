"""Each observer has its own interval, and none of them changes the run."""

import hvdtrain
from tests import jobs


def test_the_callback_and_the_log_do_not_depend_on_what_is_displayed(tiny_data, tmp_path, capsys):
    seen = []

    def meddle(record):
        seen.append((record["kind"], record["step"]))
        record.clear()

    flags = {"data_dir": tiny_data, "log_dir": tmp_path, "display_every": 10, "log_every": 4}
    hvdtrain.train(jobs.small_table(ranks=6), meddle, **flags)
    assert [step for kind, step in seen if kind == "train"] == list(range(18))
    assert seen.index(("eval", 5)) == seen.index(("train", 4)) + 1
    logged = jobs.records(tmp_path, "train")
    assert [record["step"] for record in logged] == [0, 4, 8, 12, 16, 17]
    assert all(record["grad_norm"] > 0 for record in logged)
    shown = [line.split()[2] for line in capsys.readouterr().out.splitlines() if line.startswith("Log @train")]
    assert shown == ["steps@0", "steps@10", "steps@17"]
