"""Run by a Python that has timm and transformers. Leaves what they compute in a folder.

`random FOLDER` saves models with random weights, a subfolder each, and their logits for `images.npz`.
`real FOLDER PHOTO...` saves what two models of the Hub make of the photos.
"""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image

SMALL_VIT = {"embed_dim": 48, "depth": 2, "num_heads": 3, "dynamic_img_size": True}
SMALL_TRANSFORMER = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 112}
TIMM = {
    "vit_tiny_patch16_224": SMALL_VIT,
    "deit3_small_patch16_224": SMALL_VIT,
    "vit_small_patch14_dinov2": SMALL_VIT,
    "convnext_tiny": {"depths": [1, 1, 2, 1], "dims": [8, 16, 24, 32]},
    "convnext_atto": {},
    "mobilenetv2_100": {},
    "mobilenetv2_050": {},
}
TRANSFORMERS = {
    "vit": SMALL_TRANSFORMER | {"intermediate_size": 96},
    "dinov2": SMALL_TRANSFORMER,
    "convnext": {"depths": [1, 1, 2, 1], "hidden_sizes": [8, 16, 24, 32]},
    "mobilenet_v2": {"depth_multiplier": 0.75},
}


def stir(model, images):
    """Fresh biases, scales and statistics are all alike, and would hide two of them changing places."""
    for parameter in model.parameters():
        is_vector = parameter.squeeze().ndim == 1
        parameter += torch.randn_like(parameter) * (0.1 if is_vector else parameter.squeeze()[0].numel() ** -0.5)
    for _ in range(30):
        model.train()(images)
    return model.eval()


def save_random(folder):
    """The logits are computed in fp64, so that only one side's rounding counts against the tolerance."""
    batches = {name: torch.tensor(it).permute(0, 3, 1, 2) for name, it in np.load(folder / "images.npz").items()}
    for name, arguments in TIMM.items():
        model = stir(timm.create_model(name, num_classes=7, **arguments), batches["square"])
        (home := folder / f"timm-{name}").mkdir()
        safetensors.torch.save_model(model, home / "model.safetensors")
        config = {"architecture": name, "model_args": arguments, "pretrained_cfg": model.pretrained_cfg}
        (home / "config.json").write_text(json.dumps(config))
        np.savez(home / "logits.npz", **{shape: model.double()(it.double()) for shape, it in batches.items()})
    for name, arguments in TRANSFORMERS.items():
        config = transformers.AutoConfig.for_model(name, num_labels=7, **arguments)
        model = stir(transformers.AutoModelForImageClassification.from_config(config), batches["square"])
        model.save_pretrained(home := folder / f"transformers-{name}")
        (home / "preprocessor_config.json").write_text(json.dumps({"do_normalize": False}))
        resampling = {"interpolate_pos_encoding": True} if name == "vit" else {}
        logits = {shape: model.double()(it.double(), **resampling).logits for shape, it in batches.items()}
        np.savez(home / "logits.npz", **logits)


def save_real(folder, *photos):
    def outputs(name, kind, field):
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        model = kind.from_pretrained(name)
        inputs = (processor(Image.open(photo).convert("RGB"), return_tensors="pt") for photo in photos)
        return torch.cat([model(**it)[field] for it in inputs])

    np.savez(
        folder / "real.npz",
        vit=outputs("google/vit-base-patch16-224", transformers.AutoModelForImageClassification, "logits"),
        dinov2=outputs("facebook/dinov2-small", transformers.AutoModel, "pooler_output"),
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    {"random": save_random, "real": save_real}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
