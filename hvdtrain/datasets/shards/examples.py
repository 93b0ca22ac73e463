"""Reads and writes labelled images as tf.train.Example messages, using only protobuf."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

# This schema is wire-compatible with TensorFlow's. It declares the map of features as a list, so that the features are
# always written in the same order.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Ints" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Feature"
  field { name: "bytes" number: 1 type_name: "Bytes" } field { name: "ints" number: 3 type_name: "Ints" } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING } field { name: "feature" number: 2 type_name: "Feature" } }
message_type { name: "Features" field { name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
_Message: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Example"))
# Multi-label records have these keys and no image/class/label, so that no reader mistakes the number of a combination
# of classes for a class.
LABEL_SET = "image/class/label_set"
LABELS = "image/class/labels"


class Example(NamedTuple):
    image: bytes
    label: int  # as stored, so the numbering may start at 0 or at 1
    synset: str
    name: str
    labels: tuple[int, ...] | None = None  # the classes in multi-label data, where `label` numbers their combination


def parse_example(payload: bytes) -> Example:
    """Parses a record that has Inception's or TFDS's keys. Raises ValueError with the cause if it cannot."""
    try:
        features = {entry.key: entry.feature for entry in _Message.FromString(payload).features.entries}
    except DecodeError as error:
        raise ValueError("the record is no tf.train.Example") from error

    def first(kind: str, *keys: str) -> Any:
        for key in keys:
            if key in features and (values := getattr(features[key], kind).value):
                return values[0]
        return None

    image = first("bytes", "image/encoded", "image")
    label = first("ints", "image/class/label", "label", LABEL_SET)
    if image is None or label is None:
        raise ValueError(
            "the record needs an image and an integer label (image/encoded and image/class/label, or image and "
            f"label), but its keys are {', '.join(sorted(features)) or 'none'}"
        )
    synset = first("bytes", "image/class/synset")
    name = first("bytes", "image/filename", "file_name", "id")
    labels = tuple(features[LABELS].ints.value) if LABEL_SET in features and LABELS in features else None
    return Example(image, label, _text(synset), _text(name), labels)


def serialize_example(features: Mapping[str, bytes | str | int | list[int]]) -> bytes:
    message = _Message()
    for key, value in features.items():
        feature = message.features.entries.add(key=key).feature
        if isinstance(value, int):
            feature.ints.value.append(value)
        elif isinstance(value, list):
            feature.ints.value.extend(value)
        else:
            feature.bytes.value.append(value if isinstance(value, bytes) else value.encode(errors="backslashreplace"))
    return message.SerializeToString()


def _text(value: bytes | None) -> str:
    return value.decode(errors="backslashreplace") if value else ""
