"""Draws a contact sheet of the images that each phase really gives the model."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from hvdtrain.cluster.devices import import_tensorflow
from hvdtrain.errors import InputError
from hvdtrain.runs.job import open_job
from hvdtrain.strategy.loading import stored_table
from hvdtrain.strategy.micro_batches import MicroBatchRange
from hvdtrain.strategy.table import Table

_COLUMNS = 8
_TILE = 160
_LINE = 20
_GAP = 6


def write_contact_sheet(table: Table, data_dir: Path, out: Path, label_base: int | None = None) -> None:
    if table.synthetic:
        raise InputError(f"{table.place('synthetic')}: synthetic vectors have no pictures to preview.")
    # Use one image per step and one epoch per phase, so that any table works with any data set, however small.
    phases = [
        phase | {"epoch": [index, index + 1], "batch_size": 1} for index, phase in enumerate(table.to_json()["phases"])
    ]
    job = open_job(stored_table(table.to_json() | {"ranks": 1, "phases": phases}), data_dir, label_base)
    import_tensorflow()
    from hvdtrain.input.resources import Resources
    from hvdtrain.input.training_batches import TrainingBatches

    pitch = _TILE + _GAP
    row_height = _TILE + 2 * _LINE + _GAP
    sheet = Image.new("RGB", (_GAP + _COLUMNS * pitch, _GAP + len(phases) * row_height), "white")
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(13)
    for phase, settings in zip(job.plan.phases, table.phases, strict=True):
        top = _GAP + phase.index * row_height
        (height, width) = settings.image_size
        title = f"Phase {phase.index + 1}: epochs {settings.epoch[0]:g} to {settings.epoch[1]:g}, {height}x{width} px"
        draw.text((_GAP, top), title, "black", font)
        steps = range(phase.start_step, phase.end_step)[:_COLUMNS]
        batches = TrainingBatches(job, [[MicroBatchRange(0, 1)]] * len(phases), steps, Resources())
        for column in range(len(steps)):
            batch = next(batches)
            left = _GAP + column * pitch
            zoom = _TILE / max(height, width)
            tile = Image.fromarray(batch.inputs[0].numpy())
            size = (max(round(width * zoom), 1), max(round(height * zoom), 1))
            sheet.paste(tile.resize(size, Image.Resampling.NEAREST), (left, top + _LINE))
            labels = batch.labels[0].numpy()
            caption = ", ".join(job.class_names[it] for it in (labels.nonzero()[0] if job.is_multi_label else [labels]))
            draw.text((left, top + _LINE + _TILE), caption[:22], "dimgray", font)
        batches.close()
    try:
        sheet.save(out)
    except (OSError, ValueError) as error:
        raise InputError(f"{out}: cannot be written: {error}. Give a path that ends in .png or .jpg.") from error
