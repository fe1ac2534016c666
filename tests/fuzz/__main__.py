"""Fuzzes for as long as asked: `python -m tests.fuzz core --messages 1000000`."""

import argparse
import faulthandler
import itertools
import sys
import time

from teletensor_protocol.ops import TABLE
from tests.fuzz.callers import fuzz_callers
from tests.fuzz.data import fuzz_data
from tests.fuzz.episodes import Report, fuzz_core, fuzz_decoder
from tests.fuzz.programs import fuzz_programs

FUZZERS = {
    "callers": fuzz_callers,
    "core": fuzz_core,
    "data": fuzz_data,
    "decoder": fuzz_decoder,
    "programs": fuzz_programs,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("target", choices=FUZZERS)
    parser.add_argument("--messages", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first episode")
    args = parser.parse_args()
    faulthandler.enable()
    total = Report()
    for seed in itertools.count(args.seed):
        # First, so that it is there to be seen if native code crashes or hangs.
        print(f"\rseed {seed}, {total.counts['messages']} messages", end="", file=sys.stderr)
        known = len(total.findings)
        total.add(seed, FUZZERS[args.target](seed))
        for kind, details in list(total.findings.items())[known:]:
            print(f"\n{kind}\n  {details}", flush=True)
        if total.counts["messages"] >= args.messages:
            break
    print(f"\n{dict(total.counts)} in {time.process_time():.0f} s of CPU time")
    if total.ran:
        print(
            f"{len(total.ran)} of {len(TABLE)} ops ran; least often {total.ran.most_common()[-3:]}"
        )
    print(f"{len(total.findings)} findings")
    return bool(total.findings)


sys.exit(main())
