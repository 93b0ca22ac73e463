"""Small models with random weights, saved under the names that other libraries give their tensors."""

import json

import numpy as np
import safetensors.numpy

WIDTH = 8
HALVES = {"mean": [0.5] * 3, "std": [0.5] * 3}
VIT_CONFIG = {
    "model_type": "vit",
    "architectures": ["ViTForImageClassification"],
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
    "image_size": 12,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
    "qkv_bias": True,
    "id2label": {"0": "ant", "1": "bee", "2": "cat"},
}
VIT_PROCESSOR = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": 12}
TIMMS_CONFIG = {
    "architecture": "vit_tiny_patch16_224",
    "model_args": {"embed_dim": WIDTH, "depth": 1, "num_heads": 2, "patch_size": 4},
    "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 0.9, "interpolation": "bicubic"},
}


def save(folder, tensors, config=None, processor=None):
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    for name, values in {"config.json": config, "preprocessor_config.json": processor}.items():
        (folder / name).unlink(missing_ok=True)
        if values is not None:
            (folder / name).write_text(json.dumps(values))
    return str(folder)


def renamed(tensors, changes):
    for old, new in changes.items():
        tensors = {name.replace(old, new): it for name, it in tensors.items()}
    return tensors


def _filled(layers, bare=()):
    shapes = dict(bare)
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}


def timms_vit(outputs=0):
    layers = {"patch_embed.proj": (WIDTH, 3, 4, 4), "norm": (WIDTH,)}
    block = {"norm1": (WIDTH,), "attn.qkv": (3 * WIDTH, WIDTH), "attn.proj": (WIDTH, WIDTH), "norm2": (WIDTH,)}
    block |= {"mlp.fc1": (2 * WIDTH, WIDTH), "mlp.fc2": (WIDTH, 2 * WIDTH)}
    layers |= {f"blocks.0.{name}": shape for name, shape in block.items()}
    layers |= {"head": (outputs, WIDTH)} if outputs else {}
    return _filled(layers, {"cls_token": (1, 1, WIDTH), "pos_embed": (1, 10, WIDTH)})


def transformers_vit(outputs=3):
    """The numbers of `timms_vit`."""
    tensors = timms_vit(outputs)
    for kind in ("weight", "bias"):
        parts = np.split(tensors.pop(f"blocks.0.attn.qkv.{kind}"), 3)
        for role, part in zip(("query", "key", "value"), parts, strict=True):
            tensors[f"blocks.0.attention.attention.{role}.{kind}"] = part
    names = {
        "patch_embed.proj": "vit.embeddings.patch_embeddings.projection",
        "cls_token": "vit.embeddings.cls_token",
        "pos_embed": "vit.embeddings.position_embeddings",
        "norm.": "vit.layernorm.",
        "head": "classifier",
        "blocks": "vit.encoder.layer",
        "norm1": "layernorm_before",
        "norm2": "layernorm_after",
        "attn.proj": "attention.output.dense",
        "mlp.fc1": "intermediate.dense",
        "mlp.fc2": "output.dense",
    }
    return renamed(tensors, names)


def convnext(library):
    """Two stages of one block, with the same numbers for timm and for torchvision."""
    pairs = {
        ("stem.0", "features.0.0"): (4, 3, 4, 4),
        ("stem.1", "features.0.1"): (4,),
        ("stages.1.downsample.0", "features.2.0"): (4,),
        ("stages.1.downsample.1", "features.2.1"): (8, 4, 2, 2),
        ("head.norm", "classifier.0"): (8,),
        ("head.fc", "classifier.2"): (3, 8),
    }
    scales = {}
    is_torchvision = library == "torchvision"
    for stage, width in enumerate((4, 8)):
        timms = f"stages.{stage}.blocks.0"
        torchvisions = f"features.{2 * stage + 1}.0"
        block = {("conv_dw", 0): (width, 1, 7, 7), ("norm", 2): (width,)}
        block |= {("mlp.fc1", 3): (4 * width, width), ("mlp.fc2", 5): (width, 4 * width)}
        pairs |= {(f"{timms}.{name}", f"{torchvisions}.block.{place}"): it for (name, place), it in block.items()}
        scales |= {f"{torchvisions}.layer_scale": (width, 1, 1)} if is_torchvision else {f"{timms}.gamma": (width,)}
    return _filled({names[is_torchvision]: shape for names, shape in pairs.items()}, scales)


def mobilenet(library):
    """Only the norms' scales and the head's kernel, each holding its place in the order in which the layers run."""
    stages = [(stage, block) for stage, count in enumerate((1, 2, 3, 4, 3, 3, 1)) for block in range(count)]
    pairs = [("bn1", "features.0.1")]
    for number, (stage, block) in enumerate(stages, 1):
        places = ("0.1", "1.1", "3") if stage else ("0.1", "2")
        pairs += [(f"blocks.{stage}.{block}.bn{n}", f"features.{number}.conv.{it}") for n, it in enumerate(places, 1)]
    pairs += [("bn2", "features.18.1"), ("classifier", "classifier.1")]
    return {f"{names[library == 'torchvision']}.weight": np.full(320, n, np.float32) for n, names in enumerate(pairs)}
