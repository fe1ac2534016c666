"""The README's programs. A comment after a `print` says what it prints."""

import re
from pathlib import Path

README = Path(__file__).parents[2] / "README.md"


def programs():
    """Each one's source, and the lines that it promises."""
    sources = re.findall(r"^```python\n(.*?)^```", README.read_text(), re.S | re.M)
    found = [(source, re.findall(r"print\(.*\)  # (.*)", source)) for source in sources]
    assert any(promised for _, promised in found)
    return found
