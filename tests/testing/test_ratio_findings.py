"""The ratio rule under `tolbot run`: only rounding gets a larger multiplier."""

import json

import pytest

from support.project import Project

SUITE = """
    import ctypes, itertools
    import pytest, torch, tolbot

    def in_pairs(x):
        return sum(x[:, i : i + 4].sum(1) for i in range(0, 64, 4))

    def check(fault=lambda out: out):
        x = torch.randn(512, 64).half()
        actual = fault(in_pairs(x))
        tolbot.assert_accurate(actual, x.sum(1), x.double().sum(1), multiplier=2)

    def opaque(out):
        copy = torch.empty_like(out)
        ctypes.memmove(copy.data_ptr(), out.data_ptr(), out.nbytes)
        return copy

    def one_wrong(out):
        return out.index_add(0, torch.tensor([7]), torch.ones(1).half())

    def test_rounding():
        check()
        tolbot.record_metric("top-1", 0.7608, baseline=0.761)

    def test_rounding_that_costs_accuracy():
        check()
        tolbot.record_metric("top-1", 0.75, baseline=0.761)

    FAULTS = {"scale": lambda out: out * 1.01, "element": one_wrong}

    @pytest.mark.parametrize("fault", FAULTS)
    def test_visible(fault):
        check(FAULTS[fault])

    @pytest.mark.parametrize("fault", FAULTS)
    def test_opaque(fault):
        check(lambda out: opaque(FAULTS[fault](out)))

    def test_nan():
        check(lambda out: out * torch.nan)

    def test_unrepeatable():
        calls = itertools.count()
        tolbot.check_model(lambda x: x + next(calls), torch.randn(4), device="cpu")

    def test_no_float64():
        tolbot.check_model(lambda x: x.view(torch.int32).reshape(4), torch.randn(4), device="cpu")

    class Fragile(torch.nn.Linear):
        def forward(self, x):
            return {"logits": super().forward(x) + 8 - 8}

    def test_model():
        tolbot.check_model(Fragile(16, 16), torch.randn(32, 16), autocast=torch.bfloat16)
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ratio"), {"test_it.py": SUITE})
    project.run()
    return project


@pytest.fixture(scope="module")
def findings(project):
    return {finding["test"].partition("::")[2]: finding for finding in project.report()["findings"]}


def test_rounding_gets_a_multiplier_for_that_check_alone(findings):
    finding = findings["test_rounding"]
    assert (finding["cause"], finding["multiplier"], finding["atol"]) == ("rounding", 2, None)
    assert 2 < finding["rmse"] / finding["ref_rmse"] < finding["suggestion"]["multiplier"] <= 7
    scope = {name: finding["suggestion"][name] for name in ("test", "dtype", "device", "replaces")}
    assert scope == {
        "test": "test_it.py::test_rounding",
        "dtype": "float16",
        "device": "cpu",
        "replaces": {"multiplier": 2},
    }
    assert finding["stats"]["cosine"] > 0.999
    assert [(metric["name"], metric["value"]) for metric in finding["metrics"]] == [("top-1", 0.7608)]


def test_a_loss_in_a_metric_withdraws_the_suggestion(findings):
    finding = findings["test_rounding_that_costs_accuracy"]
    assert finding["suggestion"] is None
    assert "top-1 went from 0.761 to 0.75" in finding["message"]


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        ("test_visible[scale]", "logic"),
        ("test_visible[element]", "logic"),
        ("test_opaque[scale]", "excess"),
        ("test_opaque[element]", "excess"),
        ("test_nan", "nonfinite"),
        ("test_no_float64", "error"),
        ("test_unrepeatable", "nondeterministic"),
    ],
)
def test_what_is_not_rounding_gets_no_offer(findings, test, cause):
    assert (findings[test]["cause"], findings[test]["suggestion"], findings[test]["candidate"]) == (cause, None, None)


def test_a_models_outputs_are_checks_by_name(findings):
    finding = findings["test_model"]
    assert finding["check"] == "check_model(Fragile(16, 16), torch.randn(32, 16))['output']['logits']"
    assert (finding["cause"], finding["multiplier"]) == ("unstable", 3)


@pytest.mark.usefixtures("findings")
def test_applied_suggestions_pass_plain_pytest(project):
    fragile = next(f for f in project.report()["findings"] if f["test"] == "test_it.py::test_model")
    assert (fragile["reasons"], fragile["remedy"]["line"]) == (["unstable-formula"], 51)
    project.tolbot("apply", "results.json")
    project.tolbot("apply", "results.json", "--only", fragile["id"], "--reason", "it cancels on purpose")
    entries = json.loads((project.root / "tolerances.json").read_text())["entries"]
    assert [entry["test"] for entry in entries] == ["test_it.py::test_model", "test_it.py::test_rounding"]
    lines = project.pytest("-rp").stdout.splitlines()
    assert sorted(line.split()[1] for line in lines if line.startswith("PASSED")) == [e["test"] for e in entries]
