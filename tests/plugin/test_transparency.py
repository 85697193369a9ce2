"""Children, rewritten assertions and decorated tests behave as they do without tolbot, and keep their entries."""

import pytest

from support.project import Project
from support.samples import by_name, findings_by_name

SEEDED = """
    import multiprocessing, pytest, torch
    torch.manual_seed(3)
    context = multiprocessing.get_context("spawn")

    def draw(queue): queue.put(torch.rand(2).tolist())

    class Worker(context.Process): pass

    @pytest.mark.parametrize("kind", [context.Process, Worker])
    def test_a_seed_at_import_holds_in_a_spawned_child(kind):
        queue = context.SimpleQueue()
        kind(target=draw, args=(queue,)).start()
        assert queue.get() == torch.rand(2, generator=torch.Generator().manual_seed(3)).tolist()
"""
MODELS = """
    import torch

    class Guarded(torch.nn.Module):
        def forward(self, x):
            assert x.abs().max() < 100
            assert (x - x * 1.0).abs().max() <= 1e-3, "drifted"
            return x * 2 if x.shape[0] > 1 else x
"""
OTHERS = """
    import gc, multiprocessing, os, pathlib, tempfile, torch
    from model_helpers import Guarded

    def test_compile(): torch.compile(Guarded(), backend="eager", fullgraph=True)(torch.ones(3))
    def test_export(): torch.export.export(Guarded(), (torch.ones(3),), strict=True)

    def work(): assert torch.allclose(torch.ones(1), torch.ones(1))

    def held():
        return len(os.listdir("/dev/fd")), len(list(pathlib.Path(tempfile.gettempdir()).rglob("*.report")))

    def test_ended_children_hold_nothing():
        gc.disable()
        counts = []
        for _ in range(6):
            process = multiprocessing.get_context("fork").Process(target=work)
            process.start()
            process.join()
            counts.append(held())
        gc.enable()
        assert counts[-1] == counts[1]
"""
NAMES = """
    import multiprocessing, os, torch
    from torch.testing import assert_close

    BUG = float(os.environ.get("BUG", 0))
    assert_close(torch.ones(1), torch.ones(1))  # Or each fork would import what this does.

    def product():
        torch.manual_seed(0)
        a, b = torch.randn(32, 32), torch.randn(32, 32)
        return a @ b, (a.double() @ b.double()).float()

    def exact(): return torch.ones(8) / 8 + BUG, torch.ones(8) / 8

    def rank_main(rank):
        if rank == 0:
            out, ref = product()
            assert_close(out, ref, atol=1e-7, rtol=0)
        else:
            out, ref = exact()
            assert_close(out, ref, atol=1e-7, rtol=0)

    def in_child(rank):
        process = multiprocessing.get_context("fork").Process(target=rank_main, args=(rank,))
        process.start()
        process.join()
        return process.exitcode

    def test_both_ranks(): assert [in_child(0), in_child(1)] == [0, 0]
    def test_second_rank_only_in_a_replay(): assert in_child(0) == 0 and in_child(1) == 0
    def test_one_line(): assert [in_child(0), in_child(0)] == [0, 0]

    def test_parent_and_child():
        out, ref = exact()
        assert_close(out, ref, atol=1e-7, rtol=0)
        assert in_child(0) == 0

    class Rounds(multiprocessing.get_context("fork").Process):
        def run(self):
            out, ref = product()
            assert_close(out, ref, atol=1e-7, rtol=0)

    class Exact(multiprocessing.get_context("fork").Process):
        def run(self):
            out, ref = exact()
            assert_close(out, ref, atol=1e-7, rtol=0)

    def test_methods_of_one_name():
        assert [(one.start(), one.join(), one.exitcode)[2] for one in (Rounds(), Exact())] == [0, 0]

    def expanded(function):
        def wrapper(*args): return function(*args, 1)
        return wrapper

    @expanded
    def test_wrapped(scale):
        out, ref = product()
        assert_close(out * scale, ref, atol=1e-7, rtol=0)
"""
PLAIN = "assert_close(out, ref)"
RANKS = [f"{PLAIN} in rank_main", f"{PLAIN} in rank_main (2)"]


def test_what_passes_under_pytest_passes(tmp_path):
    project = Project(tmp_path, {"test_seeded.py": SEEDED, "test_others.py": OTHERS, "model_helpers.py": MODELS})
    (tmp_path / "tmp").mkdir()
    done, results = project.run(env={"TMPDIR": str(tmp_path / "tmp")})
    assert ([test.outcome for test in results.tests], done.returncode) == (["passed"] * 5, 0), done.stdout
    assert [check.calls for check in by_name(results)["test_ended_children_hold_nothing"].checks] == [6]


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("names"), {"test_a.py": NAMES})
    return project, by_name(project.run()[1]), findings_by_name(project.report())


@pytest.mark.parametrize(
    ("test", "names"),
    [
        ("test_both_ranks", RANKS),
        ("test_second_rank_only_in_a_replay", RANKS),
        ("test_one_line", [PLAIN]),
        ("test_parent_and_child", [f"{PLAIN} in test_parent_and_child", RANKS[0]]),
        ("test_methods_of_one_name", [f"{PLAIN} in Rounds.run", f"{PLAIN} in Exact.run"]),
        ("test_wrapped", ["assert_close(out * scale, ref)"]),
    ],
)
def test_each_line_is_a_check_of_its_own(named, test, names):
    _, tests, findings = named
    assert [check.name for check in tests[test].checks] == names
    assert [bool(finding["suggestion"]) for finding in findings[test]] == [True]


def test_an_entry_for_one_line_leaves_the_others_tight(named):
    project = named[0]
    project.entries()
    project.tolbot("apply", "results.json")
    assert "6 passed" in project.pytest().stdout
    assert "4 failed, 2 passed" in project.pytest(env={"BUG": "3e-6"}).stdout


def test_entries_under_former_names_still_apply(named):
    project, loose = named[0], {"atol": 1e-4, "rtol": 0}
    project.entries(
        {"test": "test_a.py::test_wrapped", "check": r"function(\*args, 1)", **loose},
        {"test": "*", "check": PLAIN, **loose},
        {"test": "*", "check": RANKS[1], "atol": 1e-6, "rtol": 0},
    )
    assert project.report()["verdict"] == "pass"
    assert "2 failed, 4 passed" in project.pytest(env={"BUG": "3e-6"}).stdout
