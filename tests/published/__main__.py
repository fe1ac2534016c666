"""Runs chaos.py."""

import argparse
import tempfile
from pathlib import Path

from tests.published import chaos
from tests.published.fleet import Fleet

parser = argparse.ArgumentParser(description=chaos.__doc__.splitlines()[0])
parser.add_argument("--faults", type=int, default=1000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--seconds", type=float, default=float("inf"), help="after which to stop early")
args = parser.parse_args()
with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
    print(dict(chaos.run(fleet, args.seed, args.faults, args.seconds)))
