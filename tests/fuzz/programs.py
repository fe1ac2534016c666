"""Fuzzes the messages of programs. One that is left whole must do what its steps do as calls."""

import numpy as np

from teletensor_protocol import codec, dtypes
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages import programs as p
from teletensor_protocol.ops import TABLE, UNKNOWN
from tests.fuzz import calls
from tests.fuzz.episodes import ELEMENTS, Vandal, episode
from tests.fuzz.values import damaged

SLACK = 32  # Bytes past each input, by which its offset may move.


def fuzz_programs(seed):
    return episode(ProgramVandal, seed)


class Draft:
    """Steps of any ops, over views of inputs and of earlier results."""

    def __init__(self, vandal):
        self.vandal, self.rng = vandal, vandal.rng
        self.inputs = self.rng.choices(calls.LIKELY, k=2)  # Their dtypes.
        self.results = []  # Their layouts. Until the inputs are counted, they are numbered ~at.
        self.numbers = []
        self.steps = []
        for _ in range(self.rng.choice([1, 2, 3, 6])):
            self.add_step()

    def add_step(self):
        rng = self.rng
        op = TABLE[rng.choice([*sorted(TABLE), *["copy", "add", "mul", "index_put"] * 20])]
        guess = calls.accepted(op, rng)
        results = op.infer(*guess)
        if any(UNKNOWN in spec.shape for spec in results) and rng.random() < 0.9:
            return
        if rng.random() < 0.03:
            guess = calls.inflated(guess, rng)
        kinds, operands = [], []
        for shape, dtype, scalar in guess.specs:
            operand, kind = self.scalar(dtype) if scalar else self.view(dtype, shape)
            operands.append(operand)
            kinds.append(kind)
        written = target = None
        if op.in_place and rng.random() < 0.4:
            written, target = self.view(results[0].dtype, results[0].shape)
            if (
                isinstance(kinds[0], Layout)
                and kinds[0].shape == target.shape
                and rng.random() < 0.6
            ):
                written, target = operands[0], kinds[0]
        else:
            self.results += [spec.layout() for spec in results]
        made = 0 if target else len(results)
        self.steps.append(((op.name, tuple(kinds), target, guess.attrs), operands, written, made))

    def scalar(self, dtype):
        bits = calls.contents(dtype, self.rng.randrange(2), 1, self.rng).tobytes()
        if dtype not in (dtypes.float64, dtypes.int64) or self.rng.random() < 0.5:
            return bits, dtype
        self.numbers.append((dtype, bits))
        return len(self.numbers) - 1, dtype

    def view(self, dtype, shape):
        layout = self.vandal.view(dtype, shape)
        for at, result in reversed(list(enumerate(self.results))):
            if result.dtype == dtype and result.nbytes and self.rng.random() < 0.7:
                repeated = Layout(dtype, 0, shape, (0,) * len(shape))
                choices = (layout, Layout.contiguous(dtype, shape), repeated)
                return ~at, next(each for each in choices if each.span()[1] <= result.nbytes)
        if dtype not in self.inputs or self.rng.random() < 0.2:
            self.inputs.append(dtype)
        return self.rng.choice([at for at, own in enumerate(self.inputs) if own == dtype]), layout

    def value(self, number):
        return len(self.inputs) + ~number if type(number) is int and number < 0 else number


class ProgramVandal(Vandal):
    def act(self):
        rng, draft = self.rng, Draft(self)
        harm = rng.choice([0, 0, 0.3])
        number = next(self.client.ids)
        kept = [at for at in range(len(draft.results)) if rng.random() < 0.6]
        self.define(number, draft, kept, harm)
        for _ in range(rng.choice([1, 2])):
            self.run(number, draft, kept, harm)
        if rng.random() < 0.2:
            self.request(p.ExplainProgram(number), harm=harm)
        self.garbage.append(number)

    def define(self, number, draft, kept, harm):
        steps = tuple(
            p.Step(
                codec.pack(damaged(signature, self.rng) if self.rng.random() < harm else signature),
                tuple(map(draft.value, operands)),
                draft.value(written),
                0,
            )
            for signature, operands, written, _ in draft.steps
        )
        cut = self.rng.choice([len(steps), self.rng.randint(0, len(steps))])
        sizes = tuple(ELEMENTS * dtype.itemsize for dtype in draft.inputs)
        numbers = tuple(dtype for dtype, _ in draft.numbers)
        outputs = tuple(draft.value(~at) for at in kept)
        start = p.DefineProgram(number, sizes, numbers, 1, outputs, len(steps), steps[:cut])
        self.request(start, harm=harm)
        if steps[cut:]:
            self.request(p.ExtendProgram(number, steps[cut:]), harm=harm)

    def run(self, number, draft, kept, harm):
        """Inputs of one dtype share a storage, at offsets that make them overlap or not align."""
        rng, client = self.rng, self.client
        data = {
            dtype: calls.contents(dtype, rng.choice([0, 0, 1]), ELEMENTS + SLACK, rng)
            for dtype in dict.fromkeys(draft.inputs)
        }
        ids = {dtype: client.upload(array) for dtype, array in data.items()}
        offsets = [rng.choice([0, 0, rng.randrange(SLACK)]) for _ in draft.inputs]
        outputs = tuple(next(client.ids) for _ in kept)
        request = p.RunProgram(
            number,
            tuple(ids[dtype] for dtype in draft.inputs),
            tuple(at * dtype.itemsize for at, dtype in zip(offsets, draft.inputs, strict=True)),
            b"".join(bits for _, bits in draft.numbers),
            rng.getrandbits(63),
            outputs,
            0,
        )
        if harm:
            self.request(request, harm=harm)
        elif isinstance(client.ask(request), m.Done):
            self.compare(draft, data, offsets, ids, dict(zip(kept, outputs, strict=True)))
        self.garbage += [*ids.values(), *outputs]

    def compare(self, draft, data, offsets, ids, outputs):
        client = self.client
        copies, made = {dtype: client.upload(array) for dtype, array in data.items()}, []

        def placed(value, layout):
            if value < 0:
                return layout, made[~value]
            moved = layout._replace(offset=layout.offset + offsets[value])
            return moved, copies[draft.inputs[value]]

        for (name, kinds, target, attrs), operands, written, count in draft.steps:
            pairs = [
                placed(operand, kind)
                if isinstance(kind, Layout)
                else (kind, draft.numbers[operand][1] if type(operand) is int else operand)
                for operand, kind in zip(operands, kinds, strict=True)
            ]
            place = target and placed(written, target)
            client.call(name, [kind for kind, _ in pairs], attrs, [at for _, at in pairs], place)
            made += client.outputs[:count]
        compared = [(ids[a.dtype], copies[a.dtype], a.dtype, a.shape) for a in data.values()]
        for at, output in outputs.items():
            compared.append((output, made[at], draft.results[at].dtype, draft.results[at].shape))
        for ours, plain, dtype, shape in compared:
            layout = Layout.contiguous(dtype, shape)
            if isinstance(client.ask(m.Read(plain, layout)), m.Failure):
                break  # Plain calls hold all of their results at once, and may have had no room.
            wanted = codec.decode_array(client.payload, dtype, shape).astype(complex)
            got = client.download(ours, layout).astype(complex)
            if not np.array_equal(got, wanted, equal_nan=True):
                self.rig.find("a program differs from its calls", draft.steps)
        else:
            self.rig.counts["same"] += 1
        self.garbage += [*copies.values(), *made]
