import csv
import json
import math

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import hvdtrain
from hvdtrain.strategy.changes import changes_to_the_past
from hvdtrain.strategy.loading import load_table, shipped_tables, stored_table
from hvdtrain.strategy.micro_batches import (
    micro_batches_of_rank,
    parts_per_slice,
    positions_of,
    rank_count_advice,
    step_time,
)
from hvdtrain.strategy.overrides import Overrides, override, settle_ranks
from hvdtrain.strategy.plan import Plan


def plan_of(*phases, images=100, **table):
    filled = [{"epoch": [0, 1], "lr": 0.1, "batch_size": 10, "image_size": 8} | phase for phase in phases]
    return Plan(stored_table({"ranks": 1, "phases": filled} | table), images)


def test_the_default_table_has_the_recipes_boundaries(cli):
    plan = json.loads(cli("plan", "--lr-at", "0,625", "--json"))
    assert [phase["start_step"] for phase in plan["phases"]] == [0, 1296, 4536, 11411, 14679]
    assert plan["total_steps"] == 19683
    assert plan["lr_at"] == pytest.approx({"0": 1.0, "625": 1.48225}, abs=1e-5)


def test_every_rate_of_the_record_run(shared):
    with (shared / "reference/record-run.csv").open() as file:
        logged = {row["step"]: row["lr"] for row in csv.DictReader(file) if row["lr"]}
    planned = hvdtrain.plan("imagenet-104min", lr_at=list(logged))["lr_at"]
    assert len(logged) == 33
    assert {step: f"{rate:.5f}" for step, rate in planned.items()} == logged


@pytest.mark.parametrize("name", ["typed-by-hand.yaml", "pasted-from-a-script.txt"])
def test_tables_as_users_write_them(shared, name):
    plan = hvdtrain.plan(shared / "tables" / name, train_images=1000, np=2, lr_at=[0, 100])
    assert (plan["total_steps"], plan["lr_at"]) == (150, {"0": 0.001, "100": 0.05})


@pytest.mark.parametrize("name", shipped_tables())
def test_shipped_tables_plan_and_survive_storing(name):
    table = load_table(name)
    assert stored_table(json.loads(json.dumps(table.to_json()))).to_json() == table.to_json()
    assert hvdtrain.plan(name, np=2)["total_steps"] > 0


@pytest.mark.parametrize(
    ("method", "expected"),
    [("linear", 3.4), ("exp", 4 * 0.25**0.2), ("cosine", 1 + 1.5 * (1 + math.cos(math.pi / 5))), ("poly", 2.92)],
)
def test_rate_methods(method, expected):
    assert plan_of({"lr": [4, 1], "lr_method": method}).at(2).lr == pytest.approx(expected)


def test_momentum_moves_within_a_phase():
    assert plan_of({"momentum": [0.9, 0.8]}).at(5).momentum == pytest.approx(0.85)


def test_fractional_epochs_are_cut_at_whole_ones():
    plan = plan_of({"epoch": [0, 0.29]}, {"epoch": [0.29, 1.5], "batch_size": 20})
    places = [(plan.at(step).epoch, plan.at(step).position) for step in range(plan.total_steps)]
    assert places == [(0, 0), (0, 10), (0, 29), (0, 49), (0, 69), (1, 0), (1, 20)]


@given(st.lists(st.tuples(st.integers(30, 250), st.integers(1, 9)), min_size=1, max_size=4), st.integers(70, 300))
def test_no_position_is_used_twice_in_an_epoch(lengths, images):
    edges = [sum(length for length, _ in lengths[:index]) / 100 for index in range(len(lengths) + 1)]
    phases = [{"epoch": edges[index : index + 2], "batch_size": size} for index, (_, size) in enumerate(lengths)]
    plan = plan_of(*phases, images=images, eval={"every_epochs": 0.7})
    steps = [plan.at(step) for step in range(plan.total_steps)]
    used = [(at.epoch, at.position + offset) for at in steps for offset in range(at.phase.global_batch)]
    assert len(set(used)) == len(used)
    assert all(position < images for _, position in used)
    assert plan.evaluation_count() == sum(map(plan.evaluates_after, range(plan.total_steps + 1)))


@settings(max_examples=300)
@given(st.integers(1, 40), st.integers(1, 8), st.integers(1, 20), st.integers(1, 3), st.sampled_from([None, 1, 2, 8]))
def test_ranks_divide_the_global_batch_exactly(batch_size, slices, running, earlier, grain):
    assume(math.ceil(running / slices) <= batch_size)
    (split,) = parts_per_slice(
        plan_of({"batch_size": batch_size}, ranks=slices, images=1000), running, [earlier], grain
    )
    shares = [micro_batches_of_rank(batch_size, slices, split, rank, running, grain) for rank in range(running)]
    assert sorted(it for share in shares for it in positions_of(share)) == list(range(batch_size * slices))
    for piece in (it for share in shares for it in share if it.cut_from):
        assert piece.size >= grain
        if grain > 1:  # mixup's partners stay together
            assert set(piece.rows + piece.rows[::-1]) == {piece.cut_from - 1}


@given(st.integers(128, 1024), st.integers(1, 64), st.integers(1, 64), st.sampled_from([1, 2, 8]))
def test_any_count_of_ranks_is_within_a_tenth_of_an_even_share(batch_size, slices, running, grain):
    running = min(running, slices)
    assert step_time(batch_size, slices, running, grain) <= 1.1 * slices / running


def test_a_split_is_kept_on_fewer_ranks():
    assert parts_per_slice(plan_of({}), running=1, earlier=[3]) == [3]


def test_sync_batch_norm_is_refused_with_accumulation():
    with pytest.raises(hvdtrain.InputError, match="cannot be combined with gradient accumulation"):
        parts_per_slice(plan_of({}, ranks=2, sync_batch_norm=True), running=1)


def test_the_global_batch_does_not_follow_the_running_ranks_unless_scaled():
    fixed, scaled = (hvdtrain.plan("imagenet-104min", np=2, scale=scale)["phases"][0] for scale in ("fixed", "linear"))
    assert (fixed["global_batch"], fixed["lr"]) == (5920, [1, 2])
    assert (scaled["global_batch"], scaled["lr"]) == (1480, [0.25, 0.5])


def test_ranks_are_settled_at_the_first_start():
    table = load_table("mlp-synthetic")
    assert settle_ranks(table, running=3).ranks == 3
    assert settle_ranks(table, running=3, num_gpus=8).ranks == 8
    assert settle_ranks(table, running=3, first_start=2).ranks == 2
    with pytest.raises(hvdtrain.InputError, match="--num_gpus 4, but 3"):
        settle_ranks(load_table("demo"), running=3, num_gpus=4)


def test_num_epochs_stretches_in_proportion():
    table = override(load_table("imagenet-104min"), Overrides(num_epochs=10))
    assert [phase.epoch[1] for phase in table.phases] == [1.5, 5.25, 8, 9, 10]


def test_only_steps_not_yet_run_may_change():
    old = plan_of({}, {"epoch": [1, 2]})
    later = plan_of({}, {"epoch": [1, 3], "lr": 0.5, "image_size": 16})
    assert changes_to_the_past(old, later, 10) == []
    assert "phase 2 (which step 10 ran) lr: was [0.1, 0.1], now [0.5, 0.5]" in changes_to_the_past(old, later, 11)
    assert changes_to_the_past(old, plan_of({"epoch": [0, 5]}), 20) == []
    assert changes_to_the_past(old, plan_of({}, {"epoch": [1, 2]}, seed=1), 1) == ["seed: was 0, now 1"]
    assert "ends at step 10" in changes_to_the_past(old, plan_of({}), 15)[0]


def test_lengthening_a_ramp_changes_its_past():
    assert changes_to_the_past(plan_of({"lr": [0, 1]}), plan_of({"lr": [0, 1], "epoch": [0, 2]}), 5)


def test_plan_draws_the_schedule(cli, tmp_path):
    cli("plan", "--plot", tmp_path / "schedule.png")
    assert (tmp_path / "schedule.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("ranks", "idle"), [(7, "43%"), (3, "11%"), (12, "33%")])
def test_slices_that_are_not_cut_leave_ranks_idle(ranks, idle):
    advice = rank_count_advice(plan_of({}, ranks=8, images=1000), ranks, grain=None)
    assert f"idle {idle} of the time" in advice and "are 1, 2, 4, 8 and multiples of 8." in advice


@pytest.mark.parametrize("ranks", [1, 3, 7, 8, 12, 23, 64])
def test_any_rank_count_needs_no_advice(cli, ranks):
    assert "ranks are" not in cli("plan", "--np", ranks)


def test_plan_refuses_an_unknown_model(cli):
    assert "Did you mean resnet50?" in cli("plan", "--model", "resnet500", expect=2)


def test_phases_that_share_an_lr_span_run_one_curve():
    whole, cut = (Plan(load_table(name), 1_281_167) for name in ("imagenet-a3", "imagenet-a3-progressive"))
    steps = [*range(0, whole.total_steps, 97), *(phase.start_step for phase in cut.phases), whole.total_steps - 1]
    assert cut.total_steps == whole.total_steps == 62_500
    assert [cut.at(step).lr for step in steps] == pytest.approx([whole.at(step).lr for step in steps], rel=1e-9)
    pixels = [
        sum((it.end_step - it.start_step) * it.settings.image_size[0] ** 2 for it in p.phases) for p in (cut, whole)
    ]
    assert pixels[0] / pixels[1] == pytest.approx(0.68, abs=0.005)


def test_an_lr_span_stretches_with_the_epochs_and_plan_shows_each_phases_own_rates():
    phases = hvdtrain.plan("imagenet-a3-progressive", num_epochs=7)["phases"]
    at_the_border = 1e-6 + (8e-3 - 1e-6) * (1 + math.cos(math.pi * 35 / 95)) / 2
    assert [*phases[1]["lr"], phases[2]["lr"][0]] == pytest.approx([8e-3, at_the_border, at_the_border])
    assert phases[-1]["lr"][1] == pytest.approx(1e-6)


def test_a_phase_must_lie_within_its_lr_span():
    with pytest.raises(hvdtrain.InputError, match="phase 1: lr_span should include all of the phase's epochs"):
        plan_of({"lr_span": [0.5, 3]})
