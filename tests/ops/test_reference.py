import re

from teletensor_protocol.ops import TABLE
from tests.ops import reference


def test_the_reference_lists_every_row_and_is_up_to_date():
    page = reference.PAGE.read_text()
    assert set(re.findall(r"^\| `(\w+)` \|", page, re.M)) == set(TABLE)
    assert page == reference.render(), "run: python -m tests.ops.reference"
