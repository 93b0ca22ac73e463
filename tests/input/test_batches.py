import io
from contextlib import closing

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy import ndimage

from hvdtrain import InputError
from hvdtrain.input.augmentation import crops
from hvdtrain.input.evaluation_batches import EvaluationSet
from hvdtrain.input.randomness import Stream, key, uniforms
from hvdtrain.input.resources import Resources
from hvdtrain.input.training_batches import TrainingBatches
from hvdtrain.input.views import crop_and_resize
from hvdtrain.runs.job import open_job
from hvdtrain.strategy.loading import stored_table
from hvdtrain.strategy.micro_batches import micro_batches_of_rank
from hvdtrain.strategy.table import View
from tests.jobs import jpeg_of, small_table, write_table


def smooth_picture(height, width, seed=0):
    noise = np.random.default_rng(seed).normal(size=(height, width, 3))
    return (128 + 1200 * ndimage.gaussian_filter(noise, (10, 10, 0))).clip(0, 255).astype(np.uint8)


def write_records(folder, jpegs):
    folder.mkdir()
    for split in ("train", "validation"):
        with tf.io.TFRecordWriter(str(folder / f"{split}-00000-of-00001")) as writer:
            for number, jpeg in enumerate(jpegs):
                example = tf.train.Example()
                example.features.feature["image/encoded"].bytes_list.value.append(jpeg)
                example.features.feature["image/class/label"].int64_list.value.append(number % 2)
                writer.write(example.SerializeToString())


def batches_of(job, steps, rank=0, running=1, threads=2):
    micro_batches = [
        micro_batches_of_rank(it.settings.batch_size, job.plan.slices, 1, rank, running) for it in job.plan.phases
    ]
    with closing(TrainingBatches(job, micro_batches, steps, Resources(threads))) as batches:
        return [[tensor.numpy() for tensor in next(batches)[:3]] for _ in steps]


def test_samples_depend_on_the_step_alone(tiny_data):
    effects = {"data_dir": "24", "color_jitter": 0.3, "randaugment": {}}
    job = open_job(stored_table(small_table(every_phase=effects)), tiny_data)
    whole = batches_of(job, range(18))
    assert [images.shape[1] for images, _, _ in whole] == [12] * 10 + [16] * 8
    assert sorted(np.concatenate([indices for _, _, indices in whole[:5]])) == list(range(150))
    assert all((job.splits["24", "train"].labels[indices] == labels).all() for _, labels, indices in whole)

    for step, (images, _, indices) in enumerate(batches_of(job, range(8, 12), rank=1, running=4, threads=1), 8):
        by_index = dict(zip(whole[step][2], whole[step][0], strict=True))
        assert (images == [by_index[index] for index in indices]).all()


def test_pixels_are_the_drawn_window(tmp_path):
    size = (100, 120)
    jpegs = [jpeg_of(smooth_picture(200, 260, seed)) for seed in range(8)]
    write_records(tmp_path / "200", jpegs)
    phases = [{"epoch": [0, 1], "lr": 1, "batch_size": 8, "image_size": size, "data_dir": "200"}]
    job = open_job(stored_table({"ranks": 1, "phases": phases}), tmp_path)
    ((images, _, indices),) = batches_of(job, range(1))

    draws = uniforms(key(0, Stream.CROP, 0), np.arange(8), crops.CROP_DRAWS)
    settings = job.table.phases[0]
    windows = crops.random_windows(np.tile([200, 260], (8, 1)), settings, draws)
    flips = draws[:, -1] < 0.5
    for image, index, (top, left, height, width), flip in zip(images, indices, windows, flips, strict=True):
        box = (left, top, left + width, top + height)
        expected = np.asarray(Image.open(io.BytesIO(jpegs[index])).resize(size[::-1], Image.Resampling.BILINEAR, box))
        expected = expected[:, ::-1] if flip else expected
        assert np.abs(image - expected.astype(float)).mean() < 2


def with_impossible_huffman_table(jpeg):
    """Its counts of codes keep their sum, so the header reads well."""
    counts = jpeg.index(b"\xff\xc4") + 5
    return jpeg[:counts] + bytes([sum(jpeg[counts : counts + 16])]) + bytes(15) + jpeg[counts + 16 :]


DAMAGE = {
    "cut": lambda jpeg: jpeg[:700],
    "table": with_impossible_huffman_table,
    "warning, then table": lambda jpeg: with_impossible_huffman_table(jpeg).replace(b"\xff\xda", b"junk\xff\xda"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_by_file_and_offset(tmp_path, kind):
    jpegs = [jpeg_of(smooth_picture(64, 64, seed)) for seed in range(4)]
    write_records(tmp_path / "64", [*jpegs[:3], DAMAGE[kind](jpegs[3])])
    phases = [{"epoch": [0, 1], "lr": 1, "batch_size": 4, "image_size": 8, "data_dir": "64", "crop_area": 1}]
    job = open_job(stored_table({"ranks": 1, "phases": phases}), tmp_path)
    data = EvaluationSet(job.evaluation_source(), View(image_size=(8, 8)), batch_size=4)
    with pytest.raises(InputError, match=r"train-00000-of-00001, offset [1-9]"):
        batches_of(job, range(1))
    with pytest.raises(InputError, match=r"validation-00000-of-00001, offset [1-9]"):
        list(data.read(data.batches, 1, "/CPU:0"))


@pytest.mark.parametrize(("crop", "box"), [("squash", (30, 20, 270, 180)), ("center", (70, 20, 230, 180))])
def test_evaluation_views_match_pillow(crop, box):
    pixels = np.random.default_rng(0).integers(0, 256, (200, 300, 3), np.uint8)
    shown = crop_and_resize(
        View(image_size=(64, 64), crop=crop, interpolation="bicubic"), tf.constant(pixels), (64, 64)
    )
    expected = Image.fromarray(pixels).resize((64, 64), Image.Resampling.BICUBIC, box)
    np.testing.assert_allclose(shown, expected, atol=2)  # Pillow rounds between its two passes


def test_rectangular_validation_keeps_the_short_side_and_every_image(tmp_path):
    write_records(tmp_path / "40", [jpeg_of(smooth_picture(*size)) for size in [(40, 40), (40, 90), (54, 40)] * 3])
    phases = [{"epoch": [0, 1], "lr": 1, "batch_size": 1, "image_size": 48, "data_dir": "40"}]
    source = open_job(stored_table({"ranks": 1, "phases": phases}), tmp_path).evaluation_source()
    data = EvaluationSet(source, View(image_size=(48, 48), crop="rect"), batch_size=2)
    batches = data.read(data.batches, 1, "/CPU:0")
    shapes = {int(index): tuple(batch.inputs.shape[1:3]) for batch in batches for index in batch.indices}
    assert [shapes[index] for index in range(9)] == [(48, 48), (48, 72), (64, 48)] * 3


def test_preview_has_a_row_for_each_phase(cli, tiny_data, tmp_path):
    cli("inspect", tiny_data, "--preview", tmp_path / "sheet.png", "--strategy", write_table(tmp_path, small_table()))
    sheet = np.asarray(Image.open(tmp_path / "sheet.png")).astype(float)
    is_coloured = sheet.std(axis=2).mean(axis=1) > 20
    assert np.count_nonzero(np.diff(is_coloured.astype(int)) == 1) == 2
