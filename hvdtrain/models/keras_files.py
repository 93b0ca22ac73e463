"""Writes `.keras` files that take 0-255 RGB pixels and can be loaded without hvdtrain."""

import json
from pathlib import Path

import keras

from hvdtrain.datasets.imagenet import display_name
from hvdtrain.models.pretrained import Pretrained
from hvdtrain.models.registry import feature_model


class Standalone:
    """A float32 copy of a trained model that normalises its own inputs."""

    def __init__(self, trained: Pretrained) -> None:
        self._spec = trained.spec
        model = trained.model()
        features = feature_model(model, trained.spec)
        flip_average = trained.view.flip_average
        self.classifier = self._on_pixels(model, "classifier", flip_average) if trained.spec.classes else None
        self.features = self._on_pixels(features, "features") if features else None
        self.variables = model.variables

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if self.features:
            self.features.save(folder / "features.keras")
        if not self.classifier:
            return
        self.classifier.save(folder / "model.keras")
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
