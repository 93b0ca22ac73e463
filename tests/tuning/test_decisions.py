"""What the tuner decides, on a made-up machine."""

import itertools

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import hvdtrain
from hvdtrain.strategy.loading import load_table, table_from_values
from hvdtrain.strategy.plan import Plan
from hvdtrain.tuning.measurements import Measurement
from hvdtrain.tuning.networks import affordable_design, default_weights
from hvdtrain.tuning.rates import choose_rate, search_rate
from hvdtrain.tuning.schedule import Stage, phases_of, spans_of
from hvdtrain.tuning.tuner import Request
from hvdtrain.tuning.writing import describe_sizes, table_text
from tests.tuning.simulation import GPU, Simulation, survey

PRETRAINED = {"model": "resnet18", "pretrained": "some/weights"}


def sizes(tuned):
    return [stage.size for stage in tuned.stages]


@settings(max_examples=25, phases=[Phase.generate])
@given(st.floats(80, 1000), st.integers(3000, 200_000), st.sampled_from([28, 32, 64]), st.floats(1e6, 1e7))
def test_the_run_fills_its_budget_and_tuning_takes_at_most_a_fifth(budget, images, side, speed):
    machine = Simulation(survey(images, side), speed)
    tuned = machine.tune(budget)
    assert machine.clock <= budget / 5
    assert 0.92 * budget < machine.seconds_of_run(tuned.values) <= budget
    assert tuned.seconds == pytest.approx(machine.seconds_of_run(tuned.values), rel=0.03)


@pytest.mark.parametrize(("budget", "stages"), [(120, 1), (3600, 3)])
def test_compiling_is_counted_and_a_size_must_repay_it(budget, stages):
    machine = Simulation(survey(1_281_167, 320, validation_images=50_000), 1.5e8, compile_seconds=30)
    tuned = machine.tune(budget, GPU, {"model": "resnet50"})
    assert len(tuned.stages) == stages
    assert machine.clock <= budget / 2
    assert 0.9 * budget < machine.seconds_of_run(tuned.values) <= budget


@given(st.integers(8, 500), st.floats(1e9, 1e18))
def test_more_operations_never_buy_a_smaller_network_or_one_that_outgrows_the_images(side, operations):
    small, large = (affordable_design(survey(side=side), it) for it in (operations, 3 * operations))
    assert sum(small.widths) <= sum(large.widths) and small.size <= large.size <= max(64, 2 * side)
    assert large.options(1000)["widths"][-1] == 512


def test_a_fastnet_ends_at_its_designs_size_with_muon_and_needs_no_trials():
    tuned = Simulation(survey(9000, 160)).tune(300, given={"model": "fastnet"}, native_size=96)
    assert (sizes(tuned), tuned.values["optimizer"], tuned.trials) == ([48, 64, 96], "muon", {})


@pytest.mark.parametrize(
    ("images", "is_student", "frozen"),
    [(900, True, [True]), (900, False, [True, False]), (20_000, True, [True, False])],
)
def test_a_few_labels_train_only_a_students_head(images, is_student, frozen):
    tuned = Simulation(survey(images, 160), 1e7).tune(600, given=PRETRAINED, is_student=is_student)
    assert [stage.frozen for stage in tuned.stages] == frozen


def test_the_default_weights_grow_with_the_operations_for_each_image():
    chosen = [default_weights(survey(1000, validation_images=0), it) for it in (1e12, 1e13, 1e15)]
    assert chosen == ["timm/resnet18.a1_in1k", "facebook/dinov2-small", "facebook/dinov2-base"]


@pytest.mark.parametrize(("speed", "size", "frozen"), [(2.1e4, 140, [True]), (3e5, 224, [True, False])])
def test_a_pretrained_vit_gets_pixels_first_and_its_backbone_what_is_left(speed, size, frozen):
    machine = Simulation(survey(372, validation_images=200), speed)
    tuned = machine.tune(240, given=PRETRAINED | {"model": "vit_s14"}, is_ceiling=True)
    assert ({*sizes(tuned)}, [stage.frozen for stage in tuned.stages]) == ({size}, frozen)
    assert Plan(table_from_values(tuned.values), 372).phases[0].end_step > 250
    assert 0.8 * 240 < machine.clock + machine.seconds_of_run(tuned.values) <= 240


@pytest.mark.parametrize("speed", range(19_000, 31_000, 1000))
def test_a_pretrained_vits_head_keeps_its_steps_when_its_size_only_just_fits(speed):
    machine = Simulation(survey(372, validation_images=200), speed)
    tuned = machine.tune(240, given=PRETRAINED | {"model": "vit_s14"}, is_ceiling=True)
    assert Plan(table_from_values(tuned.values), 372).phases[0].end_step > 250


def test_sizes_grow_and_a_longer_budget_ends_larger():
    short, long = (Simulation(survey(10_000, 64)).tune(budget) for budget in (60, 3000))
    assert sizes(long) == sorted(set(sizes(long)))
    assert len(sizes(long)) == 3
    assert sizes(short)[-1] < sizes(long)[-1] <= 64


def test_where_small_images_are_no_faster_it_says_that_a_fixed_size_is_best():
    tuned = Simulation(survey(), pixels_a_second=1e10, fixed_seconds=0.02).tune(600)
    assert {phase["image_size"] for phase in tuned.values["phases"]} == {32}
    assert describe_sizes(tuned).startswith("A fixed size of 32 px is best here: 16 px runs at only 1.0")


@pytest.mark.parametrize("best", [0.05, 1.5])
def test_trials_find_a_rate_far_from_the_usual(best):
    tuned = Simulation(survey(), best_rate=best).tune(1000)
    assert best / 2.5 < tuned.rate < best * 2.5
    assert max(max(phase["lr"]) for phase in tuned.values["phases"]) == tuned.rate


@given(st.floats(0.001, 10), st.floats(0.001, 1))
def test_the_rate_stays_below_one_that_diverged(limit, share):
    losses = search_rate(lambda rate: None if rate >= limit else 1 / rate, 0.4, 5)
    assert len(losses) <= 5
    assert all(choose_rate(losses, 0.4, share) < rate / 2 for rate, loss in losses.items() if loss is None)


def test_what_the_user_fixes_is_kept():
    keys = {"weight_decay": 0.125, "every_phase": {"flip": False}, "eval": {"enabled": False}}
    tuned = Simulation(survey()).tune(600, given=keys, sizes=[24], batch=50, rate=0.07)
    table = table_from_values(tuned.values)
    assert {(it.image_size, it.batch_size, it.flip) for it in table.phases} == {((24, 24), 50, False)}
    assert (table.weight_decay, table.eval.enabled, tuned.rate, tuned.trials) == (0.125, False, 0.07, {})


def test_a_budget_that_is_too_short_names_one_that_is_enough():
    with pytest.raises(hvdtrain.InputError, match="--budget 10s is too short") as refusal:
        Simulation(survey(), start_seconds=20).tune(10)
    enough = float(str(refusal.value).partition("at least --budget ")[2].partition("s")[0])
    assert Simulation(survey(), start_seconds=20).tune(enough).steps >= 50


@pytest.mark.parametrize("images", [16, 90, 10_000, 1_000_000])
def test_fine_tuning_keeps_to_its_budget_with_tuning_included_on_a_machine_that_slows_by_a_seventh(images):
    machine = Simulation(survey(images, 256, validation_images=min(2000, images // 4)))
    tuned = machine.tune(300, given=PRETRAINED, is_ceiling=True)
    assert machine.clock + 8 / 7 * machine.seconds_of_run(tuned.values) <= 300
    assert [stage.frozen for stage in tuned.stages] == ([True] if images == 16 else [True, False])


@pytest.mark.parametrize(
    ("imbalance", "keys", "sampling"),
    [(1.5, {}, "uniform"), (60, {}, "balanced"), (60, {"class_weights": None}, "uniform")],
)
def test_rare_classes_are_drawn_more_often_unless_the_user_chose(imbalance, keys, sampling):
    tuned = Simulation(survey(imbalance=imbalance)).tune(300, given=PRETRAINED | keys)
    assert {phase.sampling for phase in table_from_values(tuned.values).phases} == {sampling}


def test_unbalanced_multi_label_data_is_judged_by_map():
    table = table_from_values(Simulation(survey(imbalance=60, is_multi_label=True)).tune(300, given=PRETRAINED).values)
    assert (table.eval.metric, table.phases[-1].sampling) == (None, "balanced")


def test_a_logged_speed_of_zero_seconds_is_no_answer():
    assert not Measurement(seconds=0).answers(["speed", 32])
    assert Measurement(seconds=0, loss=1).answers(["trial", 0.1])


@pytest.mark.parametrize("keys", [{}, PRETRAINED | {"pretrained": "runs/a: b #1\n[é]"}])
def test_the_file_holds_the_table_that_was_chosen(tmp_path, keys):
    tuned = Simulation(survey(imbalance=5)).tune(300, given=keys)
    (tmp_path / "table.yaml").write_text(text := table_text(tuned, Request(300)))
    assert load_table(tmp_path / "table.yaml").to_json() == table_from_values(tuned.values).to_json()
    assert f"for {tuned.steps:,} steps" in text


@given(st.integers(8, 2_000_000), st.integers(1, 4096), st.integers(10, 3000), st.booleans())
def test_phases_have_the_steps_that_were_meant(images, batch, steps, frozen):
    batch = min(batch, images)
    spans = spans_of([Stage(16, 0.45, frozen), Stage(24, 0.35), Stage(32, 0.2)], steps, 0.4, 0.01, 0.2)
    values = {"ranks": 1, "every_phase": {"batch_size": batch, "image_size": 16}}
    plan = Plan(table_from_values(values | {"phases": phases_of(spans, images, batch)}), images)
    for span, phase in zip(spans, plan.phases, strict=True):
        assert 0 < span.end - span.start <= phase.end_step - phase.start_step <= 1.01 * (span.end - span.start)
    assert all(a.rates[1] == b.rates[0] for a, b in itertools.pairwise(spans[frozen:]))
    assert spans[-1].rates[1] == 0
