"""A long program, and the compiling of one, hold up only their own client."""

import threading

from teletensor_protocol import codec, dtypes, limits
from teletensor_protocol import messages as m
from teletensor_protocol.messages import programs as p
from teletensor_worker.executor.programs import compiler, running
from tests.compile.test_passes import ROW, step
from tests.fuzz.rig import Client, Rig

STEPS = 100


def start(rig, client):
    """Sends a program and a run of it, and leaves the worker to be driven."""
    steps = tuple(step("neg", value) for value in range(STEPS))
    client.ask(p.DefineProgram(1, (ROW.nbytes,), (), 0, (STEPS,), STEPS, steps))
    client.call("zeros", [], {"shape": ROW.shape, "dtype": dtypes.int32}, [])
    run = p.RunProgram(1, client.outputs, (), b"", 0, (2,), 0)
    rig.receive(client.route, codec.encode(client.command(run)))


def take_turn(rig):
    job = rig.core.take()
    rig.core.finish(job, job.run())
    return type(job.command.request)


def test_others_run_while_one_compiles_and_between_its_steps(monkeypatch):
    may_finish, passes = threading.Event(), compiler._passes
    monkeypatch.setattr(compiler, "_passes", lambda *args: may_finish.wait(10) and passes(*args))
    monkeypatch.setattr(running, "TURN_SECONDS", -1)
    with Rig() as rig:
        slow, quick = Client(rig, b"slow" * 4), Client(rig, b"fast" * 4)
        start(rig, slow)
        assert take_turn(rig) is p.RunProgram
        assert rig.core.take() is None
        for _ in range(4):
            rig.receive(quick.route, codec.encode(quick.command(m.Noop())))
        assert take_turn(rig) is m.Noop
        may_finish.set()
        rig.core._by_key[slow.key].workspace.programs.awaited.result()
        assert [take_turn(rig) for _ in range(6)] == [p.RunProgram, m.Noop] * 3
        rig.work()
        assert rig.inboxes[slow.route][-1][0].result == m.Done()
    assert not rig.findings


def test_a_client_that_leaves_in_the_middle_of_a_run_leaves_nothing(monkeypatch):
    monkeypatch.setattr(running, "TURN_SECONDS", -1)
    monkeypatch.setattr(compiler, "_INLINE_STEPS", STEPS)
    with Rig() as rig:
        start(rig, client := Client(rig, b"gone" * 4))
        for _ in range(STEPS // 2):
            take_turn(rig)
        assert client.send(codec.encode(m.Bye()))[0].code == "bye"
    assert not rig.findings


def test_a_clients_programs_are_bounded(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CLIENT_STEPS", 40)
    with Rig() as rig:
        client = Client(rig, b"many" * 4)
        results = [client.ask(p.DefineProgram(number, (), (), 0, (), 0, ())) for number in range(6)]
        assert [getattr(result, "kind", None) for result in results] == [None] * 5 + ["memory"]
        assert client.ask(p.DefineProgram(9, (), (), 0, (), 0, ()), freed=(0,)) == m.Done()
        too_long = p.DefineProgram(8, (), (), 0, (), limits.MAX_PROGRAM_STEPS + 1, ())
        assert "at most 65536 steps" in client.ask(too_long, freed=(1,)).message
    assert not rig.findings
