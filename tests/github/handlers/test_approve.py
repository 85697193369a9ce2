"""/approve-tolerances: who may, what it covers, and how long it holds."""

import subprocess

import msgspec
import pytest

from support import builders as b
from support.conversation import ASCEND, SETTINGS, on_a100, on_ascend, permissions, tolerances_file
from support.fake_github import shapes
from support.fake_github.hub import FORK
from support.fake_github.store import git
from support.project import Project
from tolbot.model.results_file import save_results

# On main the error is nearly as large, so that failing is no drift.
BASE = on_a100(b.check(0.004))
ROUNDING = on_a100(b.failing(error=0.008, proposed=0.02))
BUG = on_a100(b.failing("logic"))
UNVERIFIED = on_a100(b.failing("unverified", error=0.008, proposed=0.02))
REPLACES = b.CODE.fields()


def widened(cause="rounding", atol=0.02, **fields):
    """The check passes only because its tolerance grew."""
    return on_a100(b.check(0.008, atol=atol, diagnosis=cause and b.diagnosis(cause, 0.02), **fields))


def under_entry(cause="rounding", atol=0.02):
    return widened(cause, atol, replaced=b.CODE)


@pytest.fixture
def bot(bare):
    bare.install(BASE)
    return bare


def test_fail_suggest_approve_commit_green(bot, hub):
    pull = bot.open(ROUNDING)
    before = hub.head(pull)
    assert "atol 0.005 → **0.02** (4×)" in bot.comment(pull)
    assert bot.status(pull) == "failure"

    reply = bot.approve(pull)
    (entry,) = bot.entries(pull)
    assert (entry["atol"], entry["approved_by"], entry["reason"]) == (0.02, "maintainer", "TF32 rounding")
    assert entry["evidence"]["max_abs"] == 0.008
    assert hub.store.describe(hub.head(pull))[1] == [before]
    assert git(hub.store.path, "diff", "--name-only", before, hub.head(pull)) == b"tolerances.json\n"
    assert f"Committed 1 entry to `tolerances.json` in {hub.head(pull)[:7]}" in reply

    # GitHub holds the run of the bot's commit, so the verdict carries over.
    assert hub.run_of(pull).conclusion == "action_required"
    assert bot.status(pull) == "success"
    assert f"Measured at {before[:7]}" in bot.comment(pull)

    bot.measure(pull, under_entry())
    assert bot.status(pull) == "success"
    assert "Measured at" not in bot.comment(pull)
    assert "approved by maintainer" in bot.comment(pull)


def test_an_apps_commit_starts_a_run_whose_results_then_count(bot, hub, with_app):
    pull = bot.open(ROUNDING)
    assert "GitHub holds" not in bot.approve(pull)
    assert (hub.run_of(pull).status, bot.status(pull)) == ("queued", "success")
    bot.measure(pull, on_a100(b.nonfinite()))
    assert bot.status(pull) == "failure"
    bot.say(pull, "colleague", "/retest-accuracy")
    bot.sweep()
    assert bot.status(pull) == "pending"


def test_the_verdict_does_not_carry_over_a_persons_commit(bot):
    pull = bot.open(ROUNDING)
    bot.approve(pull)
    bot.push(pull)
    bot.sweep()
    assert bot.status(pull) == "pending"
    bot.measure(pull, under_entry())
    assert bot.status(pull) == "success"


@pytest.mark.parametrize(
    "later",
    [
        {"atol": 0.03},
        {"chip": None},
        {"evidence": {"max_abs": 0.9}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_approval_holds_for_those_values_only(bot, later):
    pull = bot.open(ROUNDING)
    bot.approve(pull)
    entry = b.entry(**bot.entries(pull)[0] | later)
    bot.push(pull, under_entry(atol=entry.atol), files=tolerances_file(entry))
    assert bot.status(pull) == "failure"


def test_an_approval_over_rounding_does_not_hold_over_a_later_bug(bot):
    committed, by_hand = bot.open(ROUNDING), bot.open(widened())
    for pull, later in ((committed, under_entry("logic")), (by_hand, widened("logic"))):
        bot.approve(pull)
        assert bot.status(pull) == "success"
        bot.push(pull, later)
        assert bot.status(pull) == "failure"


def test_an_approval_holds_on_that_pull_request_only(bot, hub):
    first, second = bot.open(widened()), bot.open(widened())
    command = hub.say(first, "maintainer", f"/approve-tolerances {bot.digest(first)}")
    bot.answer(command)
    assert "not the current digest" in bot.say(second, "maintainer", command["body"])
    hub.say(second, "github-actions[bot]", bot.replies_to(command)[0]["body"])
    bot.report(hub.run_of(second))
    assert (bot.status(first), bot.status(second)) == ("success", "failure")


def test_a_fork_gets_a_diff_and_a_command_that_both_lead_to_green(bot, hub, tmp_path):
    pull = bot.open(ROUNDING, author="outsider", repo=FORK, maintainer_can_modify=True)
    before = hub.head(pull)
    reply = bot.approve(pull)
    assert "doesn't let the bot write to the fork" in reply
    assert (hub.head(pull), bot.status(pull)) == (before, "failure")
    assert "approved, and has yet to be pushed" in bot.comment(pull)

    patched, applied = (hub.store.checkout(before, tmp_path / name) for name in ("patched", "applied"))
    git(patched, "apply", stdin=reply.split("```diff\n")[1].split("```")[0].encode())
    save_results(tmp_path / "results.json", ROUNDING)
    arguments = reply.split("results.json)")[1].split("```")[0].split()
    assert Project(applied).tolbot("apply", tmp_path / "results.json", *arguments).returncode == 0
    assert f"gh run download {hub.run_of(pull).id} --repo acme/models --name tolbot-a100-tf32-1-1" in reply
    subprocess.run(["bash", "-n"], input=reply.split("```sh\n")[1].split("```")[0], text=True, check=True)
    for folder in (patched, applied):
        bot.push(pull, under_entry(), files={"tolerances.json": (folder / "tolerances.json").read_bytes()})
        assert bot.status(pull) == "success"


@pytest.mark.parametrize(("allowed", "entries"), [(True, 1), (False, 0)])
def test_a_fork_is_committed_to_only_if_it_allows_edits(bot, hub, allowed, entries):
    hub.forks_accept_tokens = True
    pull = bot.open(ROUNDING, author="outsider", repo=FORK, maintainer_can_modify=allowed)
    assert ("```diff" in bot.approve(pull)) is not allowed
    assert len(bot.entries(pull)) == entries


def test_a_protected_branch_is_not_committed_to(bot, hub):
    hub.protected.add("release")
    pull = bot.open(ROUNDING, branch="release")
    assert "default or protected branch" in bot.approve(pull)
    assert bot.entries(pull) == []


@pytest.mark.parametrize(
    ("author", "login", "words"),
    [
        ("colleague", "outsider", "write access"),
        ("outsider", "outsider", "write access"),
        ("colleague", "colleague", "admin"),
    ],
)
def test_outsiders_and_authors_cannot_approve(bot, author, login, words):
    pull = bot.open(ROUNDING, author=author)
    assert words in bot.approve(pull, login=login)
    assert (bot.entries(pull), bot.status(pull)) == ([], "failure")


def test_an_admin_may_approve_their_own_and_it_is_recorded(bot):
    pull = bot.open(ROUNDING, author="admin")
    bot.approve(pull, login="admin")
    assert bot.entries(pull)[0]["approved_by"] == "admin (an admin, on their own pull request)"
    assert bot.status(pull) == "success"


def test_a_permission_that_cannot_be_read_is_none(bot, hub):
    pull = bot.open(ROUNDING)
    hub.fail("GET .*/permission", 404, message="Not Found")
    assert "write access" in bot.approve(pull)


@pytest.mark.parametrize("measured", [False, True])
def test_a_push_between_reading_and_approving_is_refused(bot, measured):
    pull = bot.open(ROUNDING)
    digest = bot.digest(pull)
    bot.push(pull, *[ROUNDING] * measured)
    assert "nothing was approved" in bot.say(pull, "maintainer", f"/approve-tolerances {digest}")
    assert bot.entries(pull) == []


def test_other_values_at_the_same_commit_make_the_digest_stale(bot, hub):
    pull = bot.open(ROUNDING)
    digest, run = bot.digest(pull), hub.run_of(pull)
    hub.rerun(run, list(run.jobs), "colleague")
    bot.finish(run, on_a100(b.failing(error=0.008, proposed=0.5)))
    assert "not the current digest" in bot.say(pull, "maintainer", f"/approve-tolerances {digest}")
    assert "**0.5**" in bot.comment(pull)


def test_a_push_while_the_bot_commits_is_kept(bot, hub):
    pull = bot.open(ROUNDING)
    hub.fail("PATCH .*/git/refs", meanwhile=lambda: bot.push(pull, files={"late.py": "kept"}))
    assert "The branch moved" in bot.approve(pull)
    assert (hub.store.read(hub.head(pull), "late.py"), bot.entries(pull)) == (b"kept", [])


@pytest.mark.parametrize("request_line", ["PATCH .*/git/refs", "POST .*/issues/1/comments"])
def test_a_502_after_a_write_leaves_one_commit_and_one_reply(bot, hub, request_line):
    pull = bot.open(ROUNDING)
    before = hub.head(pull)
    hub.fail(request_line, 502, after=True)
    assert "Committed" in bot.approve(pull)
    assert hub.store.describe(hub.head(pull))[1] == [before]
    assert (len(hub.comments), bot.status(pull)) == (3, "success")


def _in_another_process(bot, comment, tmp_path):
    environment = bot.environment(shapes.comment_event(comment), permissions("accuracy-command", "command"))
    environment = {name: value for name, value in environment.items() if value}
    return lambda: Project(tmp_path).tolbot("github", "command", env=environment).check_returncode()


def test_two_approvals_at_once_commit_once(bot, hub, tmp_path):
    pull = bot.open(ROUNDING)
    before = hub.head(pull)
    slow, quick = (hub.say(pull, login, f"/approve-tolerances {bot.digest(pull)}") for login in ("maintainer", "admin"))
    hub.fail("PATCH .*/git/refs", meanwhile=_in_another_process(bot, quick, tmp_path))
    assert "The branch moved" in bot.answer(slow)
    assert hub.store.describe(hub.head(pull))[1] == [before]
    assert (bot.entries(pull)[0]["approved_by"], bot.status(pull)) == ("admin", "success")


def test_two_waivers_at_once_both_count(bare, hub, tmp_path):
    bare.install()
    pull = bare.open(on_a100(b.failing("logic"), b.failing("excess", name="other")))
    commands = [f"/approve-tolerances {bare.digest(pull)} {name} reason: intended" for name in bare.ids(pull)]
    slow, quick = (hub.say(pull, "maintainer", command) for command in commands)
    hub.fail("PATCH .*/comments", meanwhile=_in_another_process(bare, quick, tmp_path))
    bare.answer(slow)
    assert bare.status(pull) == "success"
    assert "2 accepted findings" in bare.comment(pull)


def test_the_same_event_twice_is_answered_once(bot, hub):
    pull = bot.open(ROUNDING)
    command = hub.say(pull, "maintainer", f"/approve-tolerances {bot.digest(pull)}")
    bot.answer(command)
    head = hub.head(pull)
    bot.answer(command)
    assert (len(bot.replies_to(command)), hub.head(pull)) == (1, head)


@pytest.mark.parametrize("change", ["edit", "delete", "demote", "edit the record", "forge the record"])
def test_an_approval_lapses_with_what_it_rests_on(bot, hub, change):
    pull = bot.open(widened())
    command = hub.say(pull, "maintainer", f"/approve-tolerances {bot.digest(pull)}")
    bot.answer(command)
    assert bot.status(pull) == "success"
    (record,) = bot.replies_to(command)
    match change:
        case "edit":
            hub.edit(command, command["body"] + " reason: changed later")
        case "delete":
            del hub.comments[command["id"]]
        case "demote":
            hub.permissions["maintainer"] = "read"
        case "edit the record":
            hub.edit(record, record["body"])
        case "forge the record":
            record["login"] = "outsider"
    bot.sweep()
    assert bot.status(pull) == "failure"


def test_a_comment_edited_into_a_command_does_nothing(bot, hub):
    pull = bot.open(ROUNDING)
    comment = hub.say(pull, "maintainer", "Looks fine")
    hub.edit(comment, f"/approve-tolerances {bot.digest(pull)}")
    assert bot.answer(comment, "edited") is None
    assert "was edited" in bot.answer(comment)
    assert bot.entries(pull) == []


def test_a_hand_edited_entry_blocks_whatever_approved_by_says(bot, hub):
    entry = b.entry(0.02, replaces=REPLACES, approved_by="admin")
    pull = bot.open(under_entry(), files=tolerances_file(entry))
    before = hub.head(pull)
    assert bot.status(pull) == "failure"
    assert "4× looser; the cause is TF32 rounding; 0.02 would do" in bot.comment(pull)
    bot.approve(pull)
    assert (bot.status(pull), hub.head(pull)) == ("success", before)


OLD = b.entry(0.02, replaces=REPLACES, evidence={"max_abs": 0.004})
TIGHT = b.entry(0.001, test="tests/test_other.py::test_tight", replaces=REPLACES)


@pytest.mark.parametrize(
    ("entries", "state"),
    [
        ([msgspec.structs.replace(OLD, evidence={"max_abs": 0.4}), TIGHT], "failure"),
        ([OLD], "failure"),
        ([OLD, TIGHT, b.entry(test="*", waive="loosened")], "failure"),
        ([msgspec.structs.replace(OLD, atol=0.01), TIGHT], "success"),
    ],
    ids=["raised evidence", "deleted tight entry", "new waiver", "tightened"],
)
def test_edits_to_the_file_need_a_reason_unless_they_tighten(bare, entries, state):
    passing = on_a100(b.check(0.004, atol=0.02, replaced=b.CODE))
    bare.install(passing, files=tolerances_file(OLD, TIGHT))
    pull = bare.open(passing, files=tolerances_file(*entries))
    assert bare.status(pull) == state
    if state == "failure":
        assert "say why" in bare.approve(pull)
        bare.waive_all(pull)
        assert bare.status(pull) == "success"


def test_a_pull_request_cannot_run_on_fewer_ranks_than_the_base_asks_for(bare):
    bare.install(on_a100(ranks=2), settings=SETTINGS + "ranks = 2\n")
    fewer = bare.open(on_a100(), files={"pyproject.toml": SETTINGS})
    assert bare.status(fewer) == "failure"
    assert "settings ask for 2" in bare.comment(fewer)
    assert bare.status(bare.open(on_a100(ranks=4))) == "success"


def test_a_pull_request_is_judged_by_the_settings_of_the_base(bare):
    bare.install(BASE, on_ascend(), settings=SETTINGS + ASCEND)
    dropped = bare.open(BASE, files={"pyproject.toml": SETTINGS})
    assert bare.status(dropped) == "failure"
    assert "changes tolbot's settings" in bare.comment(dropped)

    on_cpu = on_a100(b.check(0.004), machine=b.machine(device="cpu"))
    moved = bare.open(on_cpu, on_ascend(), files={"pyproject.toml": SETTINGS.replace("cuda", "cpu") + ASCEND})
    assert bare.status(moved) == "failure"
    assert "it ran on cpu" in bare.comment(moved)

    rooted = bare.open(on_a100(b.check(0.004), root="tests"), on_ascend())
    assert bare.status(rooted) == "failure"
    assert "rootdir" in bare.comment(rooted)


def test_a_malformed_file_blocks_until_it_is_corrected(bot):
    pull = bot.open(BASE, files={"tolerances.json": '{"tolbot": 1,\n"entries": [}'})
    assert bot.status(pull) == "failure"
    assert "tolerances.json:2" in bot.comment(pull)
    assert "is corrected" in bot.say(pull, "maintainer", "/approve-tolerances 0123456789ab")


def test_a_pull_request_can_fix_the_malformed_files_of_the_base(bare):
    bare.install(BASE, settings="[tool.tolbot]\ntargts = 1\n", files={"tolerances.json": "{"})
    pull = bare.open(BASE, files={"pyproject.toml": SETTINGS, **tolerances_file()})
    assert bare.status(pull) == "failure"
    bare.waive_all(pull)
    assert bare.status(pull) == "success"


@pytest.mark.parametrize(
    "results",
    [
        BUG,
        UNVERIFIED,
        widened("logic"),
        widened(atol=100),
        widened(atol=4),
        on_a100(b.check(0.004, atol=0.02)),
        on_a100(b.nonfinite()),
        b.results(b.case(b.check(0.004), failure=b.Failure(kind="crash", message="Segmentation fault"))),
        b.results(b.case(b.check(0.004), id="tests/test_conv.py::test_renamed")),
        on_a100(b.failing(error=0.0324)),
    ],
    ids=["bug", "candidate", "over a bug", "blind", "vast", "needless", "nan", "crash", "removed", "drift"],
)
def test_anything_but_plain_rounding_needs_an_id_and_a_reason(bot, results):
    pull = bot.open(results)
    assert "accepts the changes that are due to rounding" not in bot.comment(pull)
    assert "say why" in bot.approve(pull, "reason: all of it")
    assert "say why" in bot.approve(pull, *bot.ids(pull))
    assert (bot.entries(pull), bot.status(pull)) == ([], "failure")
    bot.waive_all(pull)
    assert bot.status(pull) == "success"
    assert "known and tracked" in bot.comment(pull)


def test_an_accepted_candidate_is_committed_with_the_maintainers_reason(bot):
    pull = bot.open(UNVERIFIED)
    bot.waive_all(pull)
    assert [(entry["atol"], entry["reason"]) for entry in bot.entries(pull)] == [(0.02, "known and tracked")]


def test_a_bulk_approval_leaves_a_bug_beside_it_blocking(bare):
    bare.install()
    pull = bare.open(on_a100(b.failing(), b.failing("logic", name="other")))
    assert "1 other finding still blocks" in bare.approve(pull)
    assert ([entry["check"] for entry in bare.entries(pull)], bare.status(pull)) == ([b.CHECK], "failure")


def test_a_waiver_lapses_when_the_failure_grows(bot):
    pull = bot.open(BUG)
    bot.waive_all(pull)
    bot.push(pull, BUG)
    assert bot.status(pull) == "success"
    bot.push(pull, on_a100(b.failing("logic", error=3.0)))
    assert bot.status(pull) == "failure"


def test_two_targets_that_share_a_scope_get_the_wider_entry(bare):
    bare.install()
    pull = bare.open(ROUNDING, on_a100(b.failing(error=0.02, proposed=0.04), target="a100-nightly"))
    bare.approve(pull)
    assert ([entry["atol"] for entry in bare.entries(pull)], bare.status(pull)) == ([0.04], "success")


def test_an_unknown_id_approves_nothing(bot):
    pull = bot.open(ROUNDING)
    assert "No finding has the ID `0123456789`" in bot.approve(pull, *bot.ids(pull), "0123456789")
    assert bot.entries(pull) == []


def test_one_word_names_many_needless_loosenings_or_removed_tests_but_no_bug(bare):
    def tests(name, **fields):
        return [b.case(b.check(0.004, **fields), id=f"t.py::{name}[{n}]") for n in range(20)]

    bare.install(b.results(*BASE.tests, *tests("kept"), *tests("old")))
    pull = bare.open(b.results(*widened("logic").tests, *tests("kept", atol=0.02), *tests("new")))
    assert "`loosened` names the 20 " in bare.comment(pull)
    assert "`missing` names the 20 " in bare.comment(pull)
    assert "say why" in bare.approve(pull, "loosened")
    assert "40 findings. 1 other finding still blocks" in bare.approve(pull, "loosened missing reason: one constant")
    assert bare.status(pull) == "failure"


def too_large(proposed=0.02):
    return b.diagnosis(proposed=proposed, withheld=True)


def test_rounding_too_large_to_verify_takes_one_approval_with_a_reason(bot):
    pull = bot.open(on_a100(b.check(0.008, diagnosis=too_large())))
    assert "rounding, too large to verify<br>candidate: atol" in bot.comment(pull)
    assert "Nothing was approved" in bot.approve(pull)
    bot.waive_all(pull)
    assert bot.status(pull) == "success"
    bot.measure(pull, on_a100(b.check(0.008, atol=0.02, replaced=b.CODE, diagnosis=too_large())))
    assert bot.status(pull) == "success"


def test_a_loosening_too_large_to_verify_is_not_approved_in_bulk_or_by_an_earlier_approval(bot):
    pull = bot.open(widened())
    bot.approve(pull)
    bot.push(pull, on_a100(b.check(0.008, atol=0.02, diagnosis=too_large())))
    assert "would do" not in bot.comment(pull)
    assert "Nothing was approved" in bot.approve(pull)
    assert bot.status(pull) == "failure"


def test_waiving_removed_tests_does_not_excuse_a_result_that_never_came(bare):
    kept, gone, unrun = (b.case(b.check(), id=f"t.py::{name}") for name in ("kept", "gone", "unrun"))
    bare.install(b.results(kept, gone, unrun))
    head = b.results(kept, b.case(id=unrun.id, outcome="missing"))
    pull = bare.open(head)
    assert "1 other finding still blocks" in bare.approve(pull, "missing", "reason: obsolete")
    bare.waive_all(pull)
    assert bare.status(pull) == "success"
    bare.push(pull, head)
    assert "Accuracy: 1 missing result" in bare.comment(pull)


def test_waiving_a_renamed_test_does_not_accept_its_wider_tolerance(bot):
    pull = bot.open(b.results(b.case(b.check(0.008, atol=0.5), id="tests/test_conv.py::test_conv3d[0.5]")))
    bot.approve(pull, "missing", "reason: renamed")
    assert bot.status(pull) == "failure"
    bot.waive_all(pull)
    assert bot.status(pull) == "success"
