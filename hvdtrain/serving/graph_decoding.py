"""Decodes an image inside a TensorFlow graph, with the same result as `hvdtrain.datasets.images`.

If TensorFlow's decoders cannot give that result for a file, the request fails with a message that says so."""

import functools
from collections.abc import Callable

import tensorflow as tf

from hvdtrain.datasets.deep_pixels import WHOLE_WHITES
from hvdtrain.serving import graph_headers
from hvdtrain.serving.graph_headers import FileBytes

_REFUSAL = (
    "image_bytes takes JPEG, PNG, WebP, opaque GIF and uncompressed 24- or 32-bit BMP. Convert other files to PNG, "
    "or send their pixels to the signature `images`."
)
# For each EXIF orientation, three flags: whether to swap the axes, then reverse the rows, then reverse the columns.
_TURNS = [[0, 0, 0], [0, 0, 0], [0, 0, 1], [0, 1, 1], [0, 1, 0], [1, 0, 0], [1, 0, 1], [1, 1, 1], [1, 1, 0]]


def decode_upright(encoded: tf.Tensor, white: int | None = None) -> tf.Tensor:
    """Decodes an image file to uint8 RGB and applies its EXIF orientation.

    `white` is the pixel value of white in the training images, if they had more than 8 bits. Without it, the lowest
    standard white level that covers the image's values is used."""
    file = FileBytes(encoded)
    decoders: list[tuple[tf.Tensor, Callable[[FileBytes], tf.Tensor]]] = [
        (file.has(b"\xff\xd8\xff"), _jpeg),
        (file.has(b"\x89PNG"), functools.partial(_png, white=white)),
        (file.has(b"RIFF") & file.has(b"WEBP", 8), _webp),
    ]
    branches = [(fits, functools.partial(decode, file)) for fits, decode in decoders]
    return tf.ensure_shape(tf.case(branches, default=lambda: _gif_or_bmp(file)), [None, None, 3])


def _jpeg(file: FileBytes) -> tf.Tensor:
    image = tf.io.decode_jpeg(file.encoded, channels=3, dct_method="INTEGER_ACCURATE")
    return _turned(image, graph_headers.jpeg_orientation(file))


def _png(file: FileBytes, white: int | None) -> tf.Tensor:
    def decode(channels: int) -> tf.Tensor:
        return tf.cond(
            graph_headers.png_bit_depth(file) == 16,
            lambda: _to_8_bits(tf.io.decode_png(file.encoded, channels, tf.uint16), white),
            lambda: tf.io.decode_png(file.encoded, channels),
        )

    # If asked for an alpha channel that a PNG of under 8 bits lacks, TensorFlow adds a nearly transparent one.
    image = tf.cond(graph_headers.png_has_transparency(file), lambda: _over_white(decode(4)), lambda: decode(3))
    return _turned(image, graph_headers.png_orientation(file))


def _webp(file: FileBytes) -> tf.Tensor:
    image = tf.io.decode_image(file.encoded, expand_animations=False)  # cannot add or drop a WebP's alpha channel
    opaque = tf.cond(tf.shape(image)[2] == 4, lambda: _over_white(image), lambda: image)
    return _turned(opaque, graph_headers.webp_orientation(file))


def _gif_or_bmp(file: FileBytes) -> tf.Tensor:
    """Decodes a GIF or BMP. Rejects GIFs with transparency and BMPs with a palette, because TensorFlow ignores both."""
    is_faithful = tf.cond(
        file.has(b"GIF8"),
        lambda: ~graph_headers.gif_has_transparency(file),
        lambda: file.has(b"BM") & graph_headers.bmp_is_plain(file),
    )
    with tf.control_dependencies([tf.debugging.Assert(is_faithful, [_REFUSAL])]):
        return tf.io.decode_image(tf.identity(file.encoded), channels=3, expand_animations=False)


def _to_8_bits(image: tf.Tensor, white: int | None) -> tf.Tensor:
    colour = tf.cast(image[..., :3], tf.int32)
    alpha = tf.cast(image[..., 3:], tf.int32)
    whites = tf.constant(WHOLE_WHITES)
    top = white or tf.reduce_min(tf.boolean_mask(whites, whites >= tf.reduce_max(colour)))
    return tf.cast(tf.concat([tf.minimum(colour * 256 // (top + 1), 255), alpha // 256], axis=2), tf.uint8)


def _over_white(rgba: tf.Tensor) -> tf.Tensor:
    colour = tf.cast(rgba[..., :3], tf.float32)
    opacity = tf.cast(rgba[..., 3:], tf.float32) / 255
    return tf.cast(tf.round(colour * opacity + 255 * (1 - opacity)), tf.uint8)


def _turned(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    turn = tf.cast(tf.gather(_TURNS, orientation), tf.bool)
    swapped = tf.cond(turn[0], lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
    return tf.raw_ops.Reverse(tensor=swapped, dims=[turn[1], turn[2], False])
