"""Decodes an image inside a graph, by the rule of `hvdtrain.datasets.images`: upright, and in RGB."""

import tensorflow as tf

_MAX_HEADER_BYTES = 2**17
_MAX_SEGMENTS = 16
_EXIF_MARKER, _START_OF_SCAN, _ORIENTATION_TAG, _ENTRY_BYTES = 0xFFE1, 0xFFDA, 0x0112, 12
# For each EXIF orientation: swap the axes, then reverse the rows, then the columns.
_TURNS = [[0, 0, 0], [0, 0, 0], [0, 0, 1], [0, 1, 1], [0, 1, 0], [1, 0, 0], [1, 0, 1], [1, 1, 1], [1, 1, 0]]


def decode_upright(encoded: tf.Tensor) -> tf.Tensor:
    is_jpeg = tf.io.is_jpeg(encoded)
    image = tf.cond(
        is_jpeg,
        lambda: tf.io.decode_jpeg(encoded, channels=3, dct_method="INTEGER_ACCURATE"),
        lambda: tf.io.decode_image(encoded, channels=3, expand_animations=False),
    )
    turn = tf.cast(tf.gather(_TURNS, tf.where(is_jpeg, _orientation(encoded), 1)), tf.bool)
    image = tf.cond(turn[0], lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
    return tf.ensure_shape(tf.raw_ops.Reverse(tensor=image, dims=[turn[1], turn[2], False]), [None, None, 3])


def _orientation(jpeg: tf.Tensor) -> tf.Tensor:
    header = tf.io.decode_raw(tf.strings.substr(jpeg, 0, _MAX_HEADER_BYTES), tf.uint8)

    def short(at: tf.Tensor, big_endian: tf.Tensor = True) -> tf.Tensor:
        first, second = (
            tf.cast(tf.gather(header, tf.clip_by_value(at + n, 0, tf.size(header) - 1)), tf.int32) for n in (0, 1)
        )
        return tf.where(big_endian, first * 256 + second, second * 256 + first)

    def is_exif(at: tf.Tensor) -> tf.Tensor:
        return (short(at) == _EXIF_MARKER) & (short(at + 4) == int.from_bytes(b"Ex"))

    (segment,) = tf.while_loop(
        lambda at: ~is_exif(at) & (short(at) != _START_OF_SCAN),
        lambda at: (at + 2 + short(at + 2),),
        (tf.constant(2),),
        maximum_iterations=_MAX_SEGMENTS,
    )
    tiff = segment + 10
    big = short(tiff) == int.from_bytes(b"MM")
    directory = tiff + short(tiff + tf.where(big, 6, 4), big)  # a segment is under 64 KiB: the high half is zero
    entries = directory + 2 + _ENTRY_BYTES * tf.range(short(directory, big))
    value = tf.reduce_sum(tf.where(short(entries, big) == _ORIENTATION_TAG, short(entries + 8, big), 0))
    return tf.where(is_exif(segment) & (value < len(_TURNS)), value, 1)
