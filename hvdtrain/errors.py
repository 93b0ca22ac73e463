"""The errors that reach users as one message with no traceback, and the exit codes."""

import difflib
import re
from collections.abc import Iterable

EXIT_DONE = 0
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75  # EX_TEMPFAIL: the run is saved, and the same command continues it

ERROR_PREFIX = "hvdtrain: error: "

# A Path keeps only one slash of an address. A password may hold slashes, as AWS's keys do, but a port is no password.
_PASSWORDS_IN_ADDRESSES = [
    re.compile(r"(\w://?[^\s/:]{0,200}:)(?!\d+/|/)\S{1,2000}(?=@)"),
    re.compile(r"(?i)(https?://?)[^\s/:@]{1,2000}(?=@)"),  # a token in the user's place
    re.compile(
        r"(?i)([?&][\w-]{0,30}(?:sig|signature|token|password|pwd|secret|key|credential)=)[^\s&'\"]*[^\s&'\":.,]"
    ),
]


class HvdtrainError(Exception):
    """A failure whose message says the place, the cause and the fix."""

    exit_code = EXIT_FAILED

    def __init__(self, message: str) -> None:
        super().__init__(without_passwords(message))


class InputError(HvdtrainError):
    """The user's table, flags, data or set-up is wrong, so that trying again cannot help."""

    exit_code = EXIT_BAD_INPUT


def without_passwords(text: str) -> str:
    """Masks the passwords, tokens and signatures of the addresses in `text`."""
    for pattern in _PASSWORDS_IN_ADDRESSES:
        text = pattern.sub(r"\1***", text)
    return text


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence with a leading space that suggests the nearest choice, or nothing."""
    by_letters = {choice.lstrip("-"): choice for choice in choices}  # or all short flags would look alike
    nearest = difflib.get_close_matches(word.lower().lstrip("-"), list(by_letters), n=1)
    return f" Did you mean {by_letters[nearest[0]]}?" if nearest else ""
