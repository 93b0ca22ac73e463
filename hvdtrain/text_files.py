"""Reads text in the encodings and line endings that editors, Windows and spreadsheets produce."""

import logging
import re
from pathlib import Path

from bs4 import UnicodeDammit

from hvdtrain.errors import InputError

logging.getLogger("bs4.dammit").disabled = True  # it logs an empty file as a decoding failure
# Matches bytes that do not occur in Western text in Windows-1252: a UTF-8 sequence, a word in another script, or an
# accented letter in Mac Roman.
_NOT_WINDOWS_1252 = re.compile(
    rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}|[\x80-\xff]{4}"
    rb"|(?<![A-Za-z\x80-\xff])[\x80-\xff]{2,3}(?![A-Za-z\x80-\xff])|[a-z][\x87-\x8f\x9f]"
)


def decode_text(raw: bytes, place: object = "the text") -> str:
    """Decodes text by its byte-order mark, or else as UTF-8, or else as Windows-1252.

    Every line ending becomes a line feed. Almost any bytes are valid Windows-1252, so text that looks like another
    encoding is rejected instead of being garbled.
    """
    decoded = UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252", "latin-1"])
    encoding = decoded.original_encoding or "utf-8"
    if encoding == "latin-1" or (encoding == "windows-1252" and _NOT_WINDOWS_1252.search(raw)):
        line = raw.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise InputError(
            f"{place}, line {line}: has a byte that is not UTF-8, and the file is not in Windows-1252 either. "
            "Correct that line, or save the file as UTF-8."
        )
    return (decoded.unicode_markup or "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def read_text(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error
    if len(raw) > max_bytes:
        raise InputError(f"{path}: is larger than the limit of {max_bytes:,} bytes. Is it the right file?")
    return decode_text(raw, path)
