import json

import numpy as np
import pytest
import safetensors.numpy
import scipy.io

from hvdtrain import InputError
from hvdtrain.datasets import imagenet
from hvdtrain.datasets.class_matching import match_classes, match_for_scoring
from hvdtrain.models.hub.files import WEIGHTS_FILE
from hvdtrain.models.hub.reading import read_model
from hvdtrain.models.pretrained import Pretrained, transplant
from hvdtrain.models.registry import build_model
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.tensors import tensors_of
from hvdtrain.strategy.table import View

SYNSETS = imagenet.imagenet_synsets()
ENGLISH = [it.english for it in imagenet._classes()]
HUGGING_FACE = [*ENGLISH[:517], "crane2", *ENGLISH[518:]]
KERAS = [name.partition(",")[0].replace(" ", "_") for name in ENGLISH]
NUMBERS = [str(number) for number in range(1000)]
IN_TEXT_ORDER = sorted(NUMBERS)


def test_the_shipped_names_are_the_devkits(shared):
    synsets = scipy.io.loadmat(shared / "data/devkit/meta.mat", squeeze_me=True)["synsets"]
    assert sorted((row["WNID"], row["words"]) for row in synsets[:1000]) == list(zip(SYNSETS, ENGLISH, strict=True))


@pytest.mark.parametrize("of_model", [SYNSETS, HUGGING_FACE, NUMBERS], ids=["synsets", "english", "numbers"])
@pytest.mark.parametrize(
    ("of_data", "outputs"),
    [
        *((names, range(1000)) for names in (SYNSETS, ENGLISH, HUGGING_FACE, KERAS, NUMBERS)),
        (IN_TEXT_ORDER, [int(name) for name in IN_TEXT_ORDER]),
        ([f"{number:04}" for number in range(1000)], range(1000)),
        (["Great White Shark", "n02085620-Chihuahua", "n03126707", "tench, Tinca tinca"], [2, 151, 517, 0]),
    ],
    ids=lambda it: str(it[2])[:12] if isinstance(it, list | tuple) else "",
)
def test_every_way_to_name_an_imagenet_class_gives_one_output(of_data, outputs, of_model):
    assert match_classes(of_data, of_model).outputs.tolist() == list(outputs)


@pytest.mark.parametrize(
    ("of_data", "of_model", "outputs"),
    [
        (["dog"], ["cat", "dog"], [1]),
        (["Sea_Lion", "Cat"], ["cat", "sea lion"], [1, 0]),
        (["Cat"], ["cat", "Cat"], [1]),
        (["hen", "mine", "tench"], ["mine", *SYNSETS[:9]], [9, 0, 1]),
        (["1", "0"], ["cat", "dog"], [1, 0]),
        (["cat", "dog"], ["1", "0"], [1, 0]),
        (["10", "02"], ["1", "10", "2"], [1, 2]),
        (["n01443537"], IN_TEXT_ORDER, [1]),
        (["n01484850"], IN_TEXT_ORDER, [IN_TEXT_ORDER.index("2")]),
    ],
)
def test_other_classes_are_matched_by_name_or_number(of_data, of_model, outputs):
    assert match_classes(of_data, of_model).outputs.tolist() == outputs


@pytest.mark.parametrize(
    ("of_data", "of_model", "cause"),
    [
        (["crane", "hen"], SYNSETS, "its class 'crane' could be ImageNet's n02012849 or n03126707"),
        (["crane"], ENGLISH, "could be ImageNet's"),
        (NUMBERS, sorted(HUGGING_FACE), "the model's class '.*' could be"),
        ([*NUMBERS[1:], "1000"], SYNSETS, "only numbered, from 1 to 1000"),
        (NUMBERS[:200], SYNSETS, "only if they are all of 0 to 999"),
        (["cat", "dog"], ["1", "2"], "the model's 2 classes are only numbered"),
        (["cat", "hen"], SYNSETS, "1 of its 2 classes, such as 'cat'"),
        (["tench", "hen", "mine", "goldfish"], ["tench", "mine", "hen", "x"], "1 of its 4 classes, such as 'goldfish'"),
        (["Cat", "cat", "owl"], ["cat", "Cat", "dog"], "1 of its 3 classes, such as 'owl'"),
        (["hen", "yeti"], [*SYNSETS[:10], "crane"], "1 of its 2 classes, such as 'yeti'"),
        (["A-"], ["A", "B"], "such as 'A-'"),
        (["CAT"], ["cat", "Cat"], "such as 'CAT'"),
        (["0", "1"], ["1", "2"], "such as '0'"),
    ],
)
def test_a_guess_is_refused(of_data, of_model, cause):
    with pytest.raises(InputError, match=cause):
        match_classes(of_data, of_model)


def test_a_subset_is_known_by_its_images_where_all_classes_are_listed():
    own = sorted(imagenet.imagenet_subsets()["ImageNet-R"])
    assert (len(own), own[:4]) == (200, [1, 2, 4, 6])
    assert match_for_scoring(NUMBERS, SYNSETS, np.array(own)).competing.tolist() == own
    assert match_for_scoring(NUMBERS, SYNSETS, np.array([0, *own])).subset is None
    assert match_for_scoring(SYNSETS[:200], SYNSETS, np.arange(200)).subset is None


@pytest.mark.parametrize(
    ("old", "new", "columns"),
    [
        (SYNSETS, HUGGING_FACE, range(1000)),
        (SYNSETS, IN_TEXT_ORDER, [int(name) for name in IN_TEXT_ORDER]),
        ("abc", "cab", [2, 0, 1]),
        ("abc", "bdA", [1, None, 0]),
        ("abc", "123", [None] * 3),
        ("0123", "012", [None] * 3),
        ("abc", "cb", [2, 1]),
        ("ab", "bac", [1, 0, None]),
    ],
    ids=["english", "numbers", "reordered", "others", "from 1", "bare numbers", "fewer", "more"],
)
def test_fine_tuning_keeps_the_heads_weights_for_each_class_that_it_knows(old, new, columns):
    old, new = (ModelSpec("tests.user_models:without_dropout", tuple(names)) for names in (old, new))
    given = tensors_of(build_model(old, seed=0))
    model = build_model(new, seed=1)
    given["dense.0/bias"] = np.arange(old.classes, dtype=np.float32)
    tensors = transplant(Pretrained("toy", old, given, View(image_size=(8, 8))), model, new)
    for name in "dense.0/kernel", "dense.0/bias":
        fresh = tensors_of(model)[name]
        expected = [fresh[..., label] if it is None else given[name][..., it] for label, it in enumerate(columns)]
        assert np.array_equal(tensors[name], np.stack(expected, axis=-1))


def read_outline(folder, config, classes=2, prefixes=("",)):
    """Reads just enough tensors to pass for a ResNet-18."""
    names = [f"layer{stage}.{block}.bn1.bias" for stage in range(1, 5) for block in range(2)]
    tensors = {prefix + name: np.zeros(classes, np.float32) for name in [*names, "fc.bias"] for prefix in prefixes}
    safetensors.numpy.save_file(tensors, folder / WEIGHTS_FILE)
    (folder / "config.json").write_text(json.dumps(config))
    return read_model(str(folder))


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "model."])
def test_a_wrappers_prefix_is_dropped(tmp_path, prefix):
    spec, tensors, _ = read_outline(tmp_path, {"architecture": "gluon_resnet18_v1b"}, prefixes=[prefix])
    assert (spec.name, tensors.keys()) == ("resnet18", read_outline(tmp_path, {})[1].keys())
    with pytest.raises(InputError, match="under a second name"):
        read_outline(tmp_path, {}, prefixes=["", prefix])


@pytest.mark.parametrize(
    ("config", "names"),
    [
        ({}, SYNSETS),
        ({"id2label": dict(enumerate(ENGLISH))}, SYNSETS),
        ({"id2label": {1: "dog", 0: "cat"}}, ("cat", "dog")),
        ({"id2label": {0: "LABEL_0", 1: "LABEL_1"}}, ("0", "1")),
        ({"label_names": [f"bird {it}" for it in NUMBERS]}, tuple(f"bird {it}" for it in NUMBERS)),
    ],
    ids=["unnamed", "imagenet", "transformers", "placeholders", "another thousand"],
)
def test_weights_bring_their_class_names(tmp_path, config, names):
    assert read_outline(tmp_path, config, len(names))[0].class_names == names


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"architecture": "resnetblur18"}, "has architecture 'resnetblur18'"),
        ({"architecture": "resnet18", "model_args": {"output_stride": 8}}, "has output_stride 8"),
        ({"hidden_act": "gelu"}, "has hidden_act 'gelu'"),
        ({"downsample_in_bottleneck": True}, "has downsample_in_bottleneck True"),
        ({"label_names": ["a", "b", "c"]}, "names 3 classes"),
    ],
)
def test_a_config_that_describes_another_model_is_refused(tmp_path, config, cause):
    with pytest.raises(InputError, match=cause):
        read_outline(tmp_path, config)
