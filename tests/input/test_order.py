import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain import InputError
from hvdtrain.input.order import Order
from hvdtrain.runs.job import open_job
from hvdtrain.strategy.changes import changes_to_the_past
from hvdtrain.strategy.loading import stored_table
from hvdtrain.strategy.plan import Plan
from tests.input.test_batches import batches_of
from tests.jobs import small_table


def epochs_of(labels, epochs=1, slices=1, batch_size=1, seed=0, **keys):
    """Indices by epoch, step, slice and row."""
    phases = [{"epoch": [0, epochs], "lr": 1, "batch_size": batch_size, "image_size": 8} | keys]
    (phase,) = Plan(stored_table({"ranks": slices, "phases": phases}), len(labels)).phases
    order = Order(seed, phase, np.array(labels))
    starts = np.arange(phase.end_step // epochs) * phase.global_batch
    found = [order.indices(epoch, starts, np.arange(phase.global_batch)) for epoch in range(epochs)]
    return np.reshape(found, (epochs, -1, slices, batch_size))


@given(st.integers(2, 4), st.integers(4, 8), st.integers(1, 5), st.integers(1, 6), st.integers(0, 99))
def test_copies_follow_each_other_and_go_to_different_slices(repeats, slices, batch_size, steps, seed):
    labels = [0] * (repeats * slices * batch_size * steps)
    (epoch,) = epochs_of(labels, 1, slices, batch_size, seed, repeats=repeats)
    plain = epochs_of(labels, seed=seed).ravel()
    assert epoch.swapaxes(1, 2).ravel().tolist() == plain[: len(labels) // repeats].repeat(repeats).tolist()
    assert all(len(set(rows)) == batch_size for rows in epoch.reshape(-1, batch_size))


@given(st.lists(st.integers(0, 40), min_size=1, max_size=6).filter(any), st.integers(0, 99))
def test_classes_take_equal_turns_and_so_do_a_classs_images(sizes, seed):
    classes = np.count_nonzero(sizes)
    sizes[np.argmax(sizes)] += -sum(sizes) % classes
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
    epochs = epochs_of(labels, 5, seed=seed, sampling="balanced").reshape(5, -1)
    for done in range(1, 6):
        times = np.bincount(epochs[:done].ravel(), minlength=len(labels))
        for label in np.flatnonzero(sizes):
            assert times[labels == label].sum() == done * len(labels) // classes
            assert np.ptp(times[labels == label]) <= 1


def test_a_balanced_epoch_does_not_take_neighbours_in_the_file():
    labels = [0] * 1000 + list(range(1, 10))
    first, other_seed = (epochs_of(labels, seed=seed, sampling="balanced").ravel() for seed in (0, 1))
    assert np.ptp(np.bincount(np.take(labels, first))) <= 1
    assert np.histogram(first, 4, (0, 999))[0].min() > 12
    assert len(set(first) & set(other_seed)) < 35


def test_any_rank_from_any_step_gets_the_same_samples_and_copies_differ(tiny_data):
    keys = {"repeats": 3, "sampling": "balanced", "flip_vertical": True, "three_augment": True, "random_erasing": 0.5}
    table = small_table(every_phase={"data_dir": "24", "randaugment": "rand-m9-mstd0.5-inc1"} | keys)
    job = open_job(stored_table(table), tiny_data)
    whole = batches_of(job, range(12))
    for rank in range(3):
        for step, share in enumerate(batches_of(job, range(8, 12), rank, running=3), 8):
            for own, everyones in zip(share, whole[step], strict=True):
                by_slice = everyones.reshape(6, -1, *own.shape[1:])
                np.testing.assert_array_equal(own, np.concatenate(by_slice[rank::3]))
    images, _, indices = whole[0]
    assert np.unique(indices, return_counts=True)[1].tolist() == [3] * 10
    assert len({image.tobytes() for image in images}) == 30


def test_vertical_flips_turn_half_of_the_images_and_change_nothing_else(tiny_data):
    def images(**keys):
        job = open_job(stored_table(small_table(every_phase={"data_dir": "24"} | keys)), tiny_data)
        return np.concatenate([batch[0] for batch in batches_of(job, range(10))])

    plain = images()
    flipped = images(flip_vertical=True)
    unmirrored = images(flip=False)
    is_turned, is_same, is_unmirrored = (
        (a == b).all(axis=(1, 2, 3)) for a, b in [(flipped, plain[:, ::-1]), (flipped, plain), (plain, unmirrored)]
    )
    assert (is_turned | is_same).all()
    assert np.bincount(2 * is_turned + is_unmirrored) / 300 == pytest.approx([0.25] * 4, abs=0.08)


@pytest.mark.parametrize(
    "keys",
    [{"repeats": 2}, {"sampling": "balanced"}, {"flip_vertical": True}, {"three_augment": True}, {"random_erasing": 1}],
    ids=str,
)
def test_a_resumed_run_may_change_these_only_in_phases_to_come(keys):
    first, second = small_table()["phases"]
    old, new = (Plan(stored_table(small_table(phases=[first, last])), 150) for last in (second, second | keys))
    assert changes_to_the_past(old, new, 10) == []
    assert next(iter(keys)) in changes_to_the_past(old, new, 11)[0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"class_weights": "balanced"}, "a rare class would count"), ({"synthetic": {}}, "synthetic")],
)
def test_balancing_that_cannot_be_meant_is_refused(changes, cause):
    with pytest.raises(InputError, match=f"sampling is balanced, but .*{cause}"):
        stored_table(small_table(every_phase={"sampling": "balanced"}, **changes))


def test_alternating_flips_show_each_image_from_the_other_side_in_the_next_epoch(tiny_data):
    def epochs(flip):
        phases = [{"epoch": [0, 3], "lr": 1, "batch_size": 25, "image_size": 12, "crop_area": 1, "flip": flip}]
        job = open_job(stored_table(small_table(phases=phases)), tiny_data)
        return np.array([images[np.argsort(indices)] for images, _, indices in batches_of(job, range(3))])

    first, second, third = epochs("alternating")
    np.testing.assert_array_equal(second, first[:, :, ::-1])
    np.testing.assert_array_equal(third, first)
    assert 0.35 < (first == epochs(False)[0]).all(axis=(1, 2, 3)).mean() < 0.65
