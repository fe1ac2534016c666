"""What a name may be, and the errors that are about one."""

from teletensor._base.args import as_int
from teletensor._base.errors import Error
from teletensor_protocol.messages.published import MAX_NAME_CHARS


class UnknownNameError(Error, KeyError):
    """Nothing is published under the name."""

    def __str__(self) -> str:
        return Error.__str__(self)  # KeyError would put it in quotes.


class NameTakenError(Error, ValueError):
    """Something is published under the name already."""


def check_name(call: str, name: object) -> None:
    check_text(call, "a name", name)
    assert isinstance(name, str)
    if not 0 < len(name) <= MAX_NAME_CHARS:
        raise ValueError(f"{call}: a name has 1 to {MAX_NAME_CHARS} characters, not {len(name)}")


def as_count(call: str, what: str, value: object) -> int:
    if isinstance(value, bool):
        raise TypeError(f"{call}: {what} must be an integer, not bool")
    return as_int(value, f"{call}: {what}")


def check_text(call: str, what: str, text: object) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{call}: {what} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{call}: {what} must be valid Unicode, and {text!r} is not") from None
