"""Writes `.keras` files that take 0-255 RGB pixels and can be loaded without hvdtrain."""

import json
from pathlib import Path

import keras

from hvdtrain.datasets.imagenet import display_name
from hvdtrain.models.pretrained import Pretrained
from hvdtrain.models.registry import build_model, features_of
from hvdtrain.models.tensors import assign


class Standalone:
    """A float32 copy of a trained model that normalises its own inputs."""

    def __init__(self, trained: Pretrained) -> None:
        self._spec = trained.spec
        model = build_model(trained.spec)
        assign(model, trained.tensors, trained.source)
        self.classifier = self._on_pixels(model, "classifier", trained.view.flip_average)
        features = features_of(model)
        self.features = None
        if features is not None:
            self.features = self._on_pixels(keras.Model(model.inputs[0], features), "features")

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.classifier.save(folder / "model.keras")
        if self.features:
            self.features.save(folder / "features.keras")
        names = self._spec.class_names
        lines = (" ".join(name.splitlines()) + "\n" for name in names)  # line n holds the name of label n
        (folder / "class_names.txt").write_text("".join(lines), "utf-8", "replace")
        classes = [{"name": name, "display_name": display_name(name)} for name in names]
        (folder / "classes.json").write_text(json.dumps(classes, indent=1))

    def _on_pixels(self, model: keras.Model, name: str, flip_average: bool = False) -> keras.Model:
        x = inputs = keras.Input(model.inputs[0].shape[1:], name="pixels")
        if self._spec.takes_images:
            mean = self._spec.normalisation.mean
            std = self._spec.normalisation.std
            offset = [-centre / spread for centre, spread in zip(mean, std, strict=True)]
            x = keras.layers.Rescaling([1 / spread for spread in std], offset, name="normalise")(x)
            x = keras.ops.flip(x, axis=-1) if self._spec.normalisation.bgr else x
        outputs = (model(x) + model(keras.ops.flip(x, axis=2))) / 2 if flip_average else model(x)
        return keras.Model(inputs, outputs, name=name)
