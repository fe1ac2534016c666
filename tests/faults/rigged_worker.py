"""The real worker, with four ops replaced: `rigged_worker.py GATE [ARGUMENTS]`."""

import ctypes
import os
import sys

from teletensor_protocol.ops import elementwise
from teletensor_worker import cli
from teletensor_worker.ops.registry import LAUNCHERS, implements

GATE = sys.argv.pop(1)  # A named pipe.


def negate_at_the_gate(libc, out, x):
    gate = os.open(GATE, os.O_RDONLY)
    libc.read(gate, ctypes.create_string_buffer(1), 1)
    os.close(gate)
    out[...] = -x


@implements(elementwise.neg)
def slow(backend, outputs, x):
    negate_at_the_gate(ctypes.CDLL(None), outputs[0], x)


@implements(elementwise.sub)
def slow_and_holding_the_interpreter(backend, outputs, zero, x):
    negate_at_the_gate(ctypes.PyDLL(None), outputs[0], x)


@implements(elementwise.pow_)
def wants_scratch_memory(backend, outputs, x, exponent):
    backend.xp.empty(2**exponent, "uint8")


@implements(elementwise.eq)
def ruins_the_context(backend, outputs, x, address):
    source = 'extern "C" __global__ void stray(int* address) { *address = 1; }'
    backend.xp.RawKernel(source, "stray")((1,), (1,), (backend.xp.uint64(address),))


for row in (elementwise.neg, elementwise.sub, elementwise.pow_, elementwise.eq):
    LAUNCHERS.pop(row, None)  # A GPU's own kernel would go first.

cli.main()
