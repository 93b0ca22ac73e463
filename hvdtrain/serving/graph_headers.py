"""Reads an image file's metadata inside a graph, where no image library can be called."""

from collections.abc import Callable

import tensorflow as tf

_JPEG_EXIF = b"\xff\xe1"
_JPEG_SCAN = b"\xff\xda"
_JPEG_FILL = b"\xff\xff"
_EXIF_PREFIX = b"Exif\0\0"
_ORIENTATION_TAG = 0x0112
_ENTRY_BYTES = 12
_LONG_TYPE = 4
_PNG_SIGNATURE_BYTES = 8
_RIFF_HEADER_BYTES = 12
_PNG_ALPHA_BIT = 4
_GIF_CONTROL = b"\x21\xf9\x04"


class FileBytes:
    """Reads a file's bytes inside a graph, at int64 offsets.

    A read past the end repeats the last byte, so that damaged metadata does not raise an error."""

    def __init__(self, encoded: tf.Tensor) -> None:
        self.encoded = encoded
        self._bytes = tf.io.decode_raw(tf.strings.join([encoded, "\0"]), tf.uint8)
        self.size = tf.size(self._bytes, tf.int64) - 1

    def has(self, text: bytes, at: tf.Tensor = 0) -> tf.Tensor:
        return tf.reduce_all(self._read(at, len(text)) == list(text), axis=-1)

    def number(self, at: tf.Tensor, length: int, big_endian: tf.Tensor = True) -> tf.Tensor:
        weights = tf.constant([256**place for place in range(length)], tf.int64)
        return tf.reduce_sum(self._read(at, length) * tf.where(big_endian, weights[::-1], weights), axis=-1)

    def walk(
        self, start: tf.Tensor, ends: Callable[[tf.Tensor], tf.Tensor], length: Callable[[tf.Tensor], tf.Tensor]
    ) -> tf.Tensor:
        """Steps from block to block, and returns the offset of the first block for which `ends` is true.

        If there is no such block, the offset is past the end of the file."""
        first = tf.cast(start, tf.int64)
        return tf.while_loop(lambda at: (at < self.size) & ~ends(at), lambda at: (at + length(at),), (first,))[0]

    def _read(self, at: tf.Tensor, length: int) -> tf.Tensor:
        places = tf.cast(at, tf.int64)[..., None] + tf.range(length, dtype=tf.int64)
        return tf.cast(tf.gather(self._bytes, tf.minimum(places, self.size)), tf.int64)


def jpeg_orientation(file: FileBytes) -> tf.Tensor:
    def is_exif(at: tf.Tensor) -> tf.Tensor:
        return file.has(_JPEG_EXIF, at) & file.has(_EXIF_PREFIX, at + 4)

    def length(at: tf.Tensor) -> tf.Tensor:
        is_padding = file.has(_JPEG_FILL, at) | ~file.has(b"\xff", at)
        return tf.where(is_padding, tf.ones_like(at), 2 + file.number(at + 2, 2))

    segment = file.walk(2, lambda at: is_exif(at) | file.has(_JPEG_SCAN, at), length)
    return _orientation(file, segment + 4, is_exif(segment))


def png_orientation(file: FileBytes) -> tf.Tensor:
    start, found = _png_chunk(file, b"eXIf")
    return _orientation(file, start, found)


def png_has_transparency(file: FileBytes) -> tf.Tensor:
    return (file.number(25, 1) & _PNG_ALPHA_BIT > 0) | _png_chunk(file, b"tRNS")[1]


def png_bit_depth(file: FileBytes) -> tf.Tensor:
    return file.number(24, 1)


def webp_orientation(file: FileBytes) -> tf.Tensor:
    def length(at: tf.Tensor) -> tf.Tensor:
        size = file.number(at + 4, 4, big_endian=False)
        return 8 + size + size % 2

    chunk = file.walk(_RIFF_HEADER_BYTES, lambda at: file.has(b"EXIF", at), length)
    return _orientation(file, chunk + 8, chunk < file.size)


def gif_has_transparency(file: FileBytes) -> tf.Tensor:
    """Returns whether the GIF's first frame has a transparent colour."""
    flags = file.number(10, 1)
    palette_bytes = 3 * (flags // 128) * 2 ** (flags % 8 + 1)

    def length(extension: tf.Tensor) -> tf.Tensor:
        end = file.walk(extension + 2, lambda at: file.has(b"\0", at), lambda at: 1 + file.number(at, 1))
        return end + 1 - extension

    block = file.walk(13 + palette_bytes, lambda at: file.has(_GIF_CONTROL, at) | ~file.has(b"\x21", at), length)
    return file.has(_GIF_CONTROL, block) & (file.number(block + 3, 1) % 2 == 1)


def bmp_is_plain(file: FileBytes) -> tf.Tensor:
    """Returns whether the BMP is uncompressed and has no palette."""
    return (file.number(28, 2, big_endian=False) >= 24) & (file.number(30, 4) == 0)


def _png_chunk(file: FileBytes, name: bytes) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the offset of a chunk's content, and whether the chunk exists.

    The search stops at the pixel data, because only metadata before it is used."""
    chunk = file.walk(
        _PNG_SIGNATURE_BYTES,
        lambda at: file.has(name, at + 4) | file.has(b"IDAT", at + 4),
        lambda at: 12 + file.number(at, 4),
    )
    return chunk + 8, file.has(name, chunk + 4)


def _orientation(file: FileBytes, exif: tf.Tensor, found: tf.Tensor) -> tf.Tensor:
    """Returns the EXIF orientation, from 1 to 8. A missing or invalid orientation gives 1."""

    def read() -> tf.Tensor:
        tiff = tf.where(file.has(_EXIF_PREFIX, exif), exif + len(_EXIF_PREFIX), exif)
        big = file.has(b"MM", tiff)
        directory = tiff + file.number(tiff + 4, 4, big)
        entries = directory + 2 + _ENTRY_BYTES * tf.range(file.number(directory, 2, big))
        entries = tf.boolean_mask(entries, file.number(entries, 2, big) == _ORIENTATION_TAG)[:1]
        is_long = file.number(entries + 2, 2, big) == _LONG_TYPE
        value = tf.reduce_sum(tf.where(is_long, file.number(entries + 8, 4, big), file.number(entries + 8, 2, big)))
        return tf.where((big | file.has(b"II", tiff)) & (value >= 1) & (value <= 8), value, 1)

    return tf.cond(found, read, lambda: tf.constant(1, tf.int64))
