"""Finds a model's blocks, residual branches and kernels from the layer names that our architectures share."""

import re

import keras

from hvdtrain.models.residual import DROP_PATH_SUFFIX, LAYER_SCALE_SUFFIX
from hvdtrain.models.tensors import head_of, named_variables, walk

_BLOCK = re.compile(r"(stage\d+_)?block\d+(?=_)")
_NO_KERNEL = re.compile(rf"(bias|gamma|beta)[^/]*$|{LAYER_SCALE_SUFFIX}|(class|cls)_token|pos(ition(al)?)?_emb")


def block_numbers(model: keras.Model) -> dict[str, int]:
    """Returns each variable's group in timm's layer-wise learning rate decay, by its name in `named_variables`.

    The group is 0 in the stem, 1 to L in the blocks, L between the last block and the pooling, and L + 1 in the head.
    The result is empty unless the layers follow our naming scheme."""
    blocks = _blocks(model)
    others = {"stem_": 0, "final_": len(blocks), "embedding/": len(blocks) + 1, "head": len(blocks) + 1}
    prefixes = {f"{block}_": number for number, block in enumerate(blocks, 1)} | others
    names = named_variables(model)
    numbers = {name: number for name in names for prefix, number in prefixes.items() if name.startswith(prefix)}
    return numbers if blocks and len(numbers) == len(names) else {}


def drop_path_layers(model: keras.Model) -> list[tuple[keras.Layer, float]]:
    """Returns the drop-path layer of each residual branch, with its block's depth from 0 (first) to 1 (last)."""
    blocks = _blocks(model)
    ends = [(layer, _BLOCK.match(path)) for path, layer in walk(model) if path.endswith(DROP_PATH_SUFFIX + "/")]
    return [(layer, blocks.index(block[0]) / max(len(blocks) - 1, 1)) for layer, block in ends if block]


def is_kernel(name: str, variable: keras.Variable) -> bool:
    """Returns whether the variable is a weight matrix or a convolution kernel.

    Biases, norm weights, layer scales, class tokens and position embeddings are not kernels."""
    return len(variable.shape) >= 2 and not _NO_KERNEL.search(name)


def hidden_kernels(model: keras.Model) -> frozenset[str]:
    """Returns the names of the kernels that map features to features.

    That leaves out the classifier, a convolution of the three colour channels, and depthwise convolutions."""
    head_path, _ = head_of(model)
    return frozenset(
        name
        for name, variable in named_variables(model).items()
        if is_kernel(name, variable) and min(variable.shape[-2:]) > 3 and not name.startswith(head_path)
    )


def _blocks(model: keras.Model) -> list[str]:
    return list(dict.fromkeys(match[0] for path, _ in walk(model) if (match := _BLOCK.match(path))))
