"""Prints the requests that docs/benchmarks.md counts. Run by `pytest -qs tests/github/request_counts.py`."""

import pytest

from support import builders as b
from support.conversation import ASCEND, SETTINGS, on_a100, on_ascend, permissions
from support.fake_github import shapes


def test_one_push(bare, hub, tmp_path, monkeypatch):
    slots = [(target, shard) for target in ("a100-tf32", "h100-tf32") for shard in range(1, 17)]
    results = [b.results(b.case(b.check(), id=f"t.py::test_{n}"), target=name, shard=(n, 16)) for name, n in slots]
    sharded = SETTINGS + "shards = 16\n"
    bare.install(*results, settings=sharded + sharded.replace("a100", "h100"))
    pull = bare.open()
    run = hub.run_of(pull)
    monkeypatch.chdir(hub.store.checkout(run.sha, tmp_path / "checkout"))
    bare.env["GITHUB_SHA"] = run.sha
    bare.reporter(shapes.run_event(run) | {"action": "requested"})
    for words in (["plan", "--filters"], ["base", "--out", tmp_path / "base"]):
        bare.succeed(words, {"pull_request": shapes.pull(hub, pull)}, permissions("accuracy", "plan"))
    bare.measure(pull, *results)
    print(f"One push, 2 targets of 16 shards: {len(hub.requests)}")
    assert bare.description(pull) == "Passed"
    assert len(hub.requests) <= 150


@pytest.mark.parametrize("outage", [False, True])
def test_an_idle_sweep(bare, hub, outage):
    """All 100 have a verdict, and 15 an approval. In the outage, a target has missed main's last 30 commits."""
    bare.install(on_a100(), on_ascend(), settings=SETTINGS + ASCEND)
    for number in range(100):
        if outage and number < 30:
            bare.leave_open(hub.push({"busy.py": f"N = {number}\n"}), "ascend-910b", on_a100())
        pull = bare.open(on_a100(b.failing("logic")) if number < 15 else on_a100(), on_ascend())
        if number < 15:
            bare.waive_all(pull)
    bare.sweep()
    hub.requests.clear()
    assert not bare.sweep().stdout
    print(f"An idle sweep{' in an outage' * outage}: {len(hub.requests)}")
    assert len(hub.requests) <= (250 if outage else 150)
