import re

from teletensor_protocol.ops import TABLE
from tests.ops import classes, reference


def test_the_reference_lists_every_row_and_is_up_to_date():
    page = reference.PAGE.read_text()
    assert set(re.findall(r"^\| `(\w+)` \|", page, re.M)) == set(TABLE)
    assert page == reference.render(), "run: python -m tests.ops.reference"


def test_the_reference_of_classes_describes_every_member_and_is_up_to_date():
    page = classes.PAGE.read_text()
    assert not re.findall(r"^.*\|  \|$", page, re.M)
    assert page == classes.render(), "run: python -m tests.ops.classes"
