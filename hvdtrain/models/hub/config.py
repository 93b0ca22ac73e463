"""Parses the keys of timm's and transformers' config.json that all model families share."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hvdtrain.datasets.imagenet import IMAGENET_CLASSES, imagenet_synsets, possible_numbers
from hvdtrain.datasets.labels import numbered_classes
from hvdtrain.errors import InputError
from hvdtrain.models.hub.files import CONFIG_FILE, PROCESSOR_FILE
from hvdtrain.models.hub.preprocessing import PUBLISHED_PROCESSORS, Processor, TimmPreprocessing

# Keys that change neither the tensors nor what a classifier computes from them in evaluation.
_HARMLESS = {
    "where the weights come from": """
        _name_or_path name_or_path _commit_hash transformers_version tag url file source hf_hub_id hf_hub_filename
        license description origin_url paper_name paper_ids notes label_descriptions custom_load finetuning_task
    """,
    "training only": """
        initializer_range weight_init zero_init_last head_init_scale gradient_checkpointing loss_type
        semantic_loss_ignore_index
    """,
    "what the tensors show anyway": "num_classes num_labels num_features pool_size first_conv classifier",
    "other sizes that the model takes": """
        image_size dynamic_img_size fixed_input_size min_input_size test_input_size test_crop_pct test_pool_size
    """,
    "how PyTorch runs it": """
        dtype torch_dtype torchscript use_bfloat16 tf_legacy_loss chunk_size_feed_forward attn_implementation
        _attn_implementation _attn_implementation_autoset return_dict output_attentions output_hidden_states
    """,
    "outputs that no classifier reads": """
        stage_names out_features out_indices _out_features _out_indices do_pooling apply_layernorm reshape_hidden_states
        encoder_stride pooler_act pooler_output_size use_mask_token
    """,
    "text generation, which older transformers wrote for every model": """
        use_cache is_decoder is_encoder_decoder add_cross_attention tie_encoder_decoder tie_word_embeddings max_length
        min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature top_k top_p
        typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
        num_return_sequences output_scores return_dict_in_generate remove_invalid_values
    """,
}
_HARMLESS_KEYS = {key for keys in _HARMLESS.values() for key in keys.split()}
_DROPOUT_KEYS = r"(\w+_)?(dropout|drop(_path|_block|_connect)?)(_prob|_rate)?"
_Names = dict[str, str | int] | list[str | int]


class Config(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    # Every key that has a value, so that a family can look up its own keys.
    settings: dict[str, Any] = Field({}, exclude=True)

    architecture: str | None = None  # timm's name for the model
    pretrained_cfg: dict[str, Any] = {}
    model_args: dict[str, Any] = {}
    label_names: _Names = []
    labels: _Names = []  # timm's older key for `label_names`
    label_offset: Annotated[int, Field(ge=0)] = 0  # the number of outputs before the first class

    model_type: str | None = None  # transformers' name for the family
    architectures: list[str] = []
    id2label: _Names = {}
    label2id: dict[str, Any] = {}  # used only if no other key names the classes
    problem_type: Literal["single_label_classification", "multi_label_classification"] | None = None

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Parses a config.json. As in timm, `model_args` overrides the top level, which overrides `pretrained_cfg`."""
        before, after = (
            it if isinstance(it := values.get(key), dict) else {} for key in ("pretrained_cfg", "model_args")
        )
        settings = {key: it for level in (before, values, after) for key, it in level.items() if it is not None}
        with _reading(CONFIG_FILE):
            return cls.model_validate(settings | {"settings": settings})

    @property
    def is_transformers(self) -> bool:
        """Whether this is a native transformers model. A timm model that transformers wraps follows timm's rules."""
        return bool(self.model_type and not self.architecture)

    def keys_left_to_the_family(self, has_processor: bool) -> list[str]:
        followed = set(Config.model_fields) - {"settings"}
        if not (self.is_transformers or has_processor):
            followed |= {*TimmPreprocessing.model_fields, "img_size"}
        known = followed | _HARMLESS_KEYS
        return [key for key in self.settings if key not in known and not re.fullmatch(_DROPOUT_KEYS, key)]

    def preprocessing(self, processor: Mapping[str, Any], model_type: str) -> TimmPreprocessing | Processor | None:
        """Returns the model's preprocessing, or None if its files do not determine it.

        `model_type` is the family's model type, which is used if the config names none."""
        if not (processor or self.is_transformers):
            return self._timms_preprocessing()
        model_type = self.model_type or model_type
        if not processor and (model_type == "dinov2" or self.settings.get("image_size", 224) == 224):
            processor = PUBLISHED_PROCESSORS.get(model_type, {})
        with _reading(PROCESSOR_FILE):
            return Processor.from_json(processor, model_type) if processor else None

    def _timms_preprocessing(self) -> TimmPreprocessing:
        values = ({"interpolation": "bicubic"} if self.architecture else {}) | self.settings
        if size := values.get("img_size"):
            values["input_size"] = [3, *size] if isinstance(size, list) else [3, size, size]
        with _reading(CONFIG_FILE):
            return TimmPreprocessing.model_validate(values)

    def class_names(self, outputs: int) -> tuple[str, ...]:
        """Returns the names of the classes of a head with `outputs` outputs.

        ImageNet's classes are returned as WordNet IDs, however the config spells them. A single output is a binary
        classifier, so it has two classes."""
        stated = self._stated_names() if outputs else {}
        count = 2 if outputs == 1 else outputs
        if not stated:
            return imagenet_synsets() if count == IMAGENET_CLASSES else tuple(numbered_classes(count))
        if outputs == 1 and stated.keys() == {"0"}:
            return f"not {stated['0']}", stated["0"]
        if stated.keys() != set(numbered_classes(count)):
            raise InputError(
                f"its config.json names {len(stated)} classes, which are not those of its head, 0 to {outputs - 1}. "
                "Correct it."
            )
        names = tuple(stated[label] for label in numbered_classes(count))
        is_imagenet = possible_numbers(names[-IMAGENET_CLASSES:]) == [[n] for n in range(IMAGENET_CLASSES)]
        return imagenet_synsets() if is_imagenet and names[:-IMAGENET_CLASSES] in ((), ("background",)) else names

    def _stated_names(self) -> dict[str, str]:
        """Returns each output's name from the config, ignoring keys that hold only transformers' placeholder names."""
        found = {}
        for key in ("id2label", "label_names", "labels"):
            names = getattr(self, key)
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            found[key] = {str(label): str(name) for label, name in pairs}
        found = {key: it for key, it in found.items() if not _are_placeholders(it)}
        if len(found) > 1 and any(it != next(iter(found.values())) for it in found.values()):
            raise InputError(f"its config.json names the classes differently in {' and '.join(found)}. Remove one.")
        inverted = {str(label): name for name, label in self.label2id.items()}
        return next(iter(found.values()), {} if _are_placeholders(inverted) else inverted)


def _are_placeholders(names: Mapping[str, str]) -> bool:
    return all(name == f"LABEL_{label}" for label, name in names.items())


@contextmanager
def _reading(file: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if problem["type"] == "extra_forbidden":
            cause = "hvdtrain does not know. If it leaves the pixels as they are, remove it"
        raise InputError(f"its {file} has {problem['loc'][0]!s:.80} {problem['input']!r:.80}, which {cause}.") from None
