"""Errors and foreign text, made fit for one line of a terminal."""

import teletensor as tt

# The library's advice names Python's arguments and methods.
_ADVICE = {
    "Pass token= (without insecure=True), set": "Set",
    "token to this machine": "token to this machine, and do not pass --insecure",
    "Set token= or ": "Set ",
    "insecure=True": "--insecure",
    ", or convert it with .float()": "",
}
_EXPECTED = (tt.Error, OSError, ValueError, TypeError, LookupError, MemoryError)


def printable(text: str) -> str:
    """Spells out line breaks and escape sequences, which a name or a message may hold."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def explain(error: Exception) -> str:
    text = str(error)
    if isinstance(error, KeyError) and error.args:
        text = str(error.args[0])
    elif isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    text = text.partition("\n  issued at ")[0]  # That line is ours, and not the user's.
    for python, shell in _ADVICE.items():
        text = text.replace(python, shell)
    if not isinstance(error, _EXPECTED) or not text:
        text = ": ".join(filter(None, [type(error).__name__, text]))
    return printable(text)
