"""The exit codes, and the errors that are shown to users as one message without a traceback."""

import difflib
import re
from collections.abc import Iterable

EXIT_DONE = 0
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75  # EX_TEMPFAIL: the run is saved, and the same command resumes it

ERROR_PREFIX = "hvdtrain: error: "

# The patterns accept `:/` as well as `://`, because a Path collapses the two slashes of a URL. A password may contain
# slashes, as AWS keys do, but a port number must not be mistaken for a password.
_PASSWORDS_IN_ADDRESSES = [
    re.compile(r"(\w://?[^\s/:]{0,200}:)(?!\d+/|/)\S{1,2000}(?=@)"),
    re.compile(r"(?i)(https?://?)[^\s/:@]{1,2000}(?=@)"),  # a token in place of the user name
    re.compile(
        r"(?i)([?&][\w-]{0,30}(?:sig|signature|token|password|pwd|secret|key|credential)=)[^\s&'\"]*[^\s&'\":.,]"
    ),
]


class HvdtrainError(Exception):
    """A failure whose message says where it happened, what caused it and how to fix it."""

    exit_code = EXIT_FAILED

    def __init__(self, message: str) -> None:
        super().__init__(without_passwords(message))


class InputError(HvdtrainError):
    """An error in the user's table, flags, data or setup, which a retry cannot fix."""

    exit_code = EXIT_BAD_INPUT


def without_passwords(text: str) -> str:
    """Masks the passwords, tokens and signatures in any URLs in `text`."""
    for pattern in _PASSWORDS_IN_ADDRESSES:
        text = pattern.sub(r"\1***", text)
    return text


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the closest choice, or an empty string if no choice is close."""
    by_letters = {choice.lstrip("-"): choice for choice in choices}  # with their dashes, all short flags look alike
    nearest = difflib.get_close_matches(word.lower().lstrip("-"), list(by_letters), n=1)
    return f" Did you mean {by_letters[nearest[0]]}?" if nearest else ""
