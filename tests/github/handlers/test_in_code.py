"""With `approve-in-code`, an approval commits the number in the test, and nothing else."""

import pytest

from support import attention_project as attention
from support import builders as b
from support.conversation import SETTINGS, on_a100
from support.fake_github.hub import FORK
from support.fake_github.store import git
from tolbot.model.spans import SourceSpan

IN_CODE = "[tool.tolbot]\napprove-in-code = true\n"
FILE = "tests/test_conv.py"
SOURCE = "raise SystemExit('never run')\ndef test_conv3d():\n    assert_close(x, y, atol=0.005, rtol=0)  # 0.005\n"


def measured(error, atol="0.005", cause="rounding", file=FILE):
    numbers = {"atol": SourceSpan(file, (3, 28), (3, 28 + len(atol)), atol)}
    check = b.check(error, atol=float(atol), line=3, numbers=numbers, diagnosis=cause and b.diagnosis(cause, 0.02))
    return b.results(b.case(check, line=2))


@pytest.fixture
def bot(bare):
    bare.install(measured(0.004, cause=None), settings=IN_CODE + SETTINGS, files={FILE: SOURCE})
    return bare


def with_mode(hub, pull, mode):
    """Commits the test file with another mode, as for a script or a link."""
    store, head = hub.store, hub.head(pull)
    git(store.path, "read-tree", head)
    git(store.path, "update-index", "--cacheinfo", f"{mode},{store.blob_id(head, FILE)},{FILE}")
    hub.move(pull.repo, pull.branch, store.commit(git(store.path, "write-tree").decode().strip(), [head], "Mode"))


def test_only_the_number_changes_and_the_approval_holds_for_that_number(bot, hub):
    pull = bot.open()
    with_mode(hub, pull, "100755")
    bot.measure(pull, measured(0.008))
    before = hub.head(pull)
    assert f"`{FILE}:3`: `0.005` → `0.02`" in bot.approve(pull)
    assert hub.store.read(hub.head(pull), FILE).decode() == SOURCE.replace("=0.005", "=0.02")
    (change,) = git(hub.store.path, "diff", "--raw", before, hub.head(pull)).splitlines()
    assert change.startswith(b":100755 100755")
    assert bot.status(pull) == "success"

    bot.measure(pull, measured(0.008, "0.02"))
    assert (bot.status(pull), "approved by maintainer" in bot.comment(pull)) == ("success", True)
    for later in (measured(0.008, "0.03"), measured(0.008, "0.02", "logic"), measured(0.008)):
        bot.push(pull, later)
        assert bot.status(pull) == "failure"


@pytest.mark.parametrize("obstacle", ["moved on", "a link", "outside", "the branch's own setting"])
def test_a_number_that_cannot_be_changed_gets_an_entry(bot, hub, obstacle):
    if obstacle == "the branch's own setting":
        bot.finish(hub.push({"pyproject.toml": SETTINGS}), on_a100(b.check(0.004)))
    files = {"moved on": {FILE: f"\n{SOURCE}"}, "the branch's own setting": {"pyproject.toml": IN_CODE + SETTINGS}}
    pull = bot.open(files=files.get(obstacle, {".github/x.py": SOURCE}))
    if obstacle == "a link":
        with_mode(hub, pull, "120000")
    bot.measure(pull, measured(0.008, file=".github/x.py" if obstacle == "outside" else FILE))
    before = hub.head(pull)
    assert "Committed 1 entry" in bot.approve(pull)
    assert git(hub.store.path, "diff", "--name-only", before, hub.head(pull)) == b"tolerances.json\n"


@pytest.mark.parametrize(("use", "made"), [("", "1 number"), ("norm(x, eps=TOL)", "1 entry")])
def test_a_constant_that_another_file_uses_stays(bot, hub, use, made):
    source = "TOL = 0.005\ndef test_conv3d():\n    assert_close(x, y, atol=TOL)\n"
    pull = bot.open(files={FILE: source, "tests/gpu/test_norm.py": f"from test_conv import TOL\n{use}\n"})
    results = measured(0.008)
    results.tests[0].checks[0].numbers = {"atol": SourceSpan(FILE, (1, 6), (1, 11), "0.005")}
    bot.measure(pull, results)
    assert f"Committed {made}" in bot.approve(pull)


def test_a_fork_gets_the_diff_and_passes_once_it_is_pushed(bot, hub, tmp_path):
    pull = bot.open(measured(0.008), author="outsider", repo=FORK)
    reply = bot.approve(pull)
    assert (bot.status(pull), "--in-code" in reply) == ("failure", True)
    folder = hub.store.checkout(hub.head(pull), tmp_path / "fork")
    git(folder, "apply", stdin=reply.split("```diff\n")[1].split("```")[0].encode())
    bot.push(pull, measured(0.008, "0.02"), files={FILE: (folder / FILE).read_text()})
    assert bot.status(pull) == "success"


def test_a_bound_written_by_hand_goes_from_red_to_green(bare, hub):
    """With real torch. An entry can't change such a bound, so only editing its number helps."""
    test = attention.bfloat16_test(0).rpartition("    torch.testing")[0]
    test += "    error = (attention(query, key, value).float() - expected).abs().max()\n    assert error < 0.004\n"
    files = {"model.py": attention.MODEL, "test_model.py": test.replace(".bfloat16()", "")}
    bare.really_measure(bare.install(settings=IN_CODE + attention.SETTINGS, files=files), "cpu")
    pull = bare.open(files={"test_model.py": test})
    bare.really_measure(hub.run_of(pull), "cpu", pull=pull)
    assert "Committed 1 number" in bare.approve(pull, "test:test_model.py reason: bfloat16 now")
    assert bare.status(pull) == "success"
    (results,) = bare.really_measure(hub.run_of(pull), "cpu", pull=pull)
    assert [one.outcome for one in results.tests] == ["passed"]
    assert (bare.status(pull), "loosened for bfloat16 rounding (accepted)" in bare.comment(pull)) == ("success", True)
