"""What was written against the last release, or stored by it, still works."""

import json

import numpy as np
import pytest

import teletensor as tt
from teletensor_protocol import capabilities
from tests.compat.conftest import PROGRAMS, ROOT
from tests.support.workers import TOKEN

pytestmark = [pytest.mark.compat, pytest.mark.timeout(600)]

PAIRINGS = [("old", "new", "new"), ("new", "old", "old")]
MIXED_CLUSTERS = [("old", "old", "new"), ("new", "new", "old")]

PUBLISH = """
import numpy as np, teletensor as tt
with tt.connect() as cluster:
    x = tt.tensor(np.arange(600.0).reshape(200, 3), device=cluster.sharded())
    cluster.publish("table", x[:1])
    cluster.publish("table", {"x": x, "half": x.T.bfloat16(), "n": tt.tensor(7)}, overwrite=True)
    cluster.publish("lone", x[::2, 1])
    cluster.publish("gone", x)
    cluster.unpublish("gone")
"""
GET = """
import numpy as np, teletensor as tt
with tt.connect() as cluster:
    x, table = np.arange(600.0).reshape(200, 3), cluster.get("table")
    assert np.array_equal(table["x"].numpy(), x) and table["n"].item() == 7
    assert np.array_equal(table["half"].numpy(), x.T.astype(tt.bfloat16))
    assert np.array_equal(cluster.get("lone").numpy(), x[::2, 1])
    print({name: each.version for name, each in cluster.published().items()})
"""


@pytest.fixture
def versions(request, old, new):
    """The master's, and then each worker's."""
    return [{"old": old, "new": new}[name] for name in request.param]


@pytest.mark.parametrize("versions", PAIRINGS, ids="-".join, indirect=True)
def test_every_op_of_the_release(versions, workers, release_tree):
    master, *others = versions
    started = [version.start_worker(workers) for version in others]
    assert int(master.run(PROGRAMS / "every_op.py", workers=started, imports=[release_tree])) > 200


@pytest.mark.parametrize("versions", PAIRINGS + MIXED_CLUSTERS, ids="-".join, indirect=True)
def test_transfers_files_publishing_and_status(versions, workers, tmp_path):
    master, *others = versions
    started = [version.start_worker(workers, "--data-dir", tmp_path) for version in others]
    assert master.run(PROGRAMS / "services.py", workers=started) == "done\n"
    status = json.loads(master.run("-m", "teletensor", "status", "--json", workers=started))
    assert [worker["state"] for worker in status["workers"]] == ["up", "up"]


@pytest.mark.parametrize(
    "versions", [("old", "new"), ("new", "old")], ids="-then-".join, indirect=True
)
def test_a_state_folder_opens_whole(versions, workers, tmp_path):
    """Going back works too, as long as no later feature has written to the folder."""
    for version, program in zip(versions, (PUBLISH, GET), strict=True):
        started = [version.start_worker(workers, "--state-dir", tmp_path / n) for n in "ab"]
        printed = version.run("-c", program, workers=started)
        for worker in started:
            worker.kill()
    assert printed == "{'lone': 1, 'table': 2}\n"


def test_a_request_that_the_old_worker_lacks_says_to_upgrade_it(old, workers):
    with tt.connect(old.start_worker(workers).address, token=TOKEN) as cluster:
        (device,), x = cluster.devices, tt.arange(3)
        assert capabilities.OPTIONAL
        for name in capabilities.REQUESTS.keys() & capabilities.OPTIONAL:
            kind = capabilities.REQUESTS[name]
            with pytest.raises(tt.ProtocolError, match=f"{name} request; upgrade"):
                device._send(x._data.storage.session, kind._make([0] * len(kind._fields)))
        assert x.tolist() == [0, 1, 2]


def test_out_is_copied_into_on_an_old_worker(old, new, workers):
    addresses = [version.start_worker(workers).address for version in (new, old)]
    with tt.connect(*addresses, token=TOKEN) as cluster:
        for device in (*cluster.devices, cluster.sharded()):
            x, out = tt.arange(4.0, device=device), tt.zeros(4, device=device)
            assert tt.where(x > 1, x, 7.0, out=out).tolist() == [7, 7, 2, 3]
            assert tt.cumsum(out, 0, out=out) is out
            assert out.tolist() == [7, 14, 16, 19]


def test_the_releases_examples(new, release_tree, tmp_path):
    examples = release_tree / "examples"
    assert "accuracy: 98.83%" in new.run(examples / "digits.py")
    assert "the components" in new.run(examples / "remote_pca.py", "--rows", 2000, "--columns", 32)

    np.save(tmp_path / "table.npy", np.array([[1, 0], [0.9, 0.1], [0, 1]], np.float32))
    (tmp_path / "words.txt").write_text("cat\nkitten\nsteam\n")
    files = ["--table", tmp_path / "table.npy", "--vocabulary", tmp_path / "words.txt"]
    assert "kitten" in new.run(examples / "word_neighbours.py", "cat", "-k", 1, *files)


NUMPY_RESULTS = """
import json, teletensor as tt
from tests.interop import calls

with tt.connect():
    tensors = {name: tt.tensor(array) for name, array in calls.operands("float64").items()}
    kinds = {}
    for call in calls.each(calls.STAYING + calls.COMPUTED + calls.LINALG + calls.DOWNLOADED):
        try:
            kinds[call] = type(calls.run(call, tensors)).__name__
        except (TypeError, ValueError):
            pass
print(json.dumps(kinds))
"""


def test_numpy_gives_the_kinds_of_result_that_it_gave(old, new, workers):
    before, now = (
        json.loads(each.run("-Wignore", "-c", NUMPY_RESULTS, workers=[worker], imports=[ROOT]))
        for worker in [old.start_worker(workers)]
        for each in (old, new)
    )
    assert len(before) > 100
    corrected = {"np.nonzero(x)": "tuple", "np.nonzero(v)": "tuple"}
    assert before | corrected == {call: now[call] for call in before}


def test_a_new_format_on_an_old_worker_says_to_upgrade_it(old, workers, tmp_path):
    worker = old.start_worker(workers, "--data-dir", tmp_path)
    with worker.connect(), pytest.raises(ValueError, match=r"a\.h5.*upgrade"):
        tt.load("a.h5", remote=True)


def test_every_public_name_and_argument_is_still_there(old, new):
    before, now = (json.loads(each.run(PROGRAMS / "public_names.py")) for each in (old, new))
    assert not before.keys() - now.keys()
    for name, parameters in before.items():
        kinds = {parameter: kind for parameter, kind, _ in now[name]}
        for position, (parameter, kind, _) in enumerate(parameters):
            if kind in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"):
                assert kinds.get(parameter) in ("POSITIONAL_OR_KEYWORD", kind), (name, parameter)
            if kind == "POSITIONAL_OR_KEYWORD":
                assert now[name][position][0] == parameter, (name, parameter)
        was_required = {each for each, _, required in parameters if required}
        is_required = {each for each, kind, required in now[name] if required and "VAR" not in kind}
        assert is_required <= was_required or not parameters, name


def test_a_compiled_function_runs_plainly_on_an_old_worker(old, new, workers):
    addresses = [version.start_worker(workers).address for version in (new, old)]
    step = tt.compile(lambda x, lr: x.sub_(x * lr).sum())
    with tt.connect(*addresses, token=TOKEN) as cluster:
        for device in (cluster.devices[1], cluster.sharded()):
            x = tt.full((4,), 8.0, device=device)
            assert [step(x, lr).item() for lr in (0.5, 0.75)] == [16, 4]
            assert "too old" in step.explain(x, 0.5)


def test_doubles_are_summed_across_an_old_worker_and_a_new_one(old, new, workers):
    addresses = [version.start_worker(workers).address for version in (new, old)]
    with tt.connect(*addresses, token=TOKEN) as cluster:
        assert tt.arange(10, dtype=tt.float64, device=cluster.sharded()).sum().item() == 45
