"""The comment and the status follow the state of the pull request, whatever order the events come in."""

import re
from datetime import timedelta
from html.parser import HTMLParser

import cmarkgfm
import pytest

from support import builders as b
from support.conversation import ASCEND, SETTINGS, on_a100, on_ascend, permissions, tolerances_file
from support.fake_github import shapes
from support.fake_github.hub import ACTIONS_BOT, FORK

ROUNDING = on_a100(b.failing(error=0.0324))
BUG = on_a100(b.failing("logic"))


def test_a_passing_pull_request_gets_a_status_and_no_comment(bot, hub):
    pull = bot.open(on_a100())
    assert bot.status(pull) == "success"
    assert hub.comments == {}
    assert "passed" in bot.summary.read_text()


def test_one_comment_covers_all_targets_and_is_edited_in_place(bare, hub):
    bare.install(on_a100(), on_ascend(), settings=SETTINGS + ASCEND)
    pull = bare.open(BUG, on_ascend())
    first = bare.reports(pull)[0]["id"]
    assert "isn't rounding" in bare.comment(pull)
    assert "a100-tf32, ascend-910b" in bare.comment(pull)
    assert bare.status(pull) == "failure"
    assert hub.statuses[-1][1]["target_url"].endswith(f"#issuecomment-{first}")

    bare.push(pull, on_a100(), on_ascend())
    assert list(hub.comments) == [first]
    assert f"passed** · `{hub.head(pull)[:7]}`" in bare.comment(pull)
    assert bare.status(pull) == "success"


def test_reporting_again_writes_nothing(bot, hub, tmp_path):
    pull = bot.open()
    run = bot.finish(hub.run_of(pull), BUG)
    bot.report(run, "--html", tmp_path / "pages")
    hub.requests.clear()
    bot.report(run, "--html", tmp_path / "pages")
    assert {line.split()[0] for line in hub.requests} == {"GET"}


def test_the_comment_links_to_the_run_that_holds_the_html_report(bot, hub, tmp_path):
    bot.env["GITHUB_RUN_ID"] = "77"
    pull = bot.open()
    bot.report(bot.finish(hub.run_of(pull), BUG), "--html", tmp_path / "pages")
    assert "[HTML report](http://127.0.0.1/acme/models/actions/runs/77#artifacts)" in bot.comment(pull)
    assert "test_conv3d" in (tmp_path / "pages/pr-1.html").read_text()


def test_a_fork_is_found_by_its_branch_and_not_mistaken_for_one_of_the_same_name(bot):
    own = bot.open(branch="fix")
    fork = bot.open(BUG, author="outsider", repo=FORK, branch="fix")
    assert (bot.status(fork), bot.status(own)) == ("failure", None)


def test_failures_that_the_base_has_do_not_block(bare):
    bare.install(BUG)
    pull = bare.open(BUG)
    assert (bare.status(pull), bare.reports(pull)) == ("success", [])


def test_without_base_results_it_says_what_was_not_checked(bare, hub):
    bare.install()
    assert "loosening in test code and drift were not checked" in bare.comment(bare.open(BUG))
    assert bare.status(bare.open(on_a100())) == "success"
    assert "no base results" in hub.statuses[-1][1]["description"]


def test_a_setting_makes_absent_base_results_block_until_waived(bare):
    bare.install(settings="[tool.tolbot]\nrequire-base = true\n" + SETTINGS)
    pull = bare.open(on_a100())
    assert bare.status(pull) == "failure"
    bare.waive_all(pull)
    assert bare.status(pull) == "success"


def test_the_base_is_the_commit_that_the_run_was_merged_with(bot, hub):
    """Neither what main gained before the run, nor what it gained after, is the pull request's doing."""
    pull = bot.open()
    second = b.case(b.check(), id="tests/test_conv.py::test_new")
    tight = b.entry(0.002, test=second.id)
    bot.finish(hub.push(tolerances_file(tight)), b.results(b.case(b.check()), second))
    bot.push(pull)
    bot.finish(hub.push({"more.py": ""}), b.results(b.case(b.check()), second, b.case(b.check(), id="t.py::later")))
    bot.measure(pull, b.results(b.case(b.check()), second))
    assert bot.status(pull) == "success"
    bot.push(pull, on_a100())
    assert "test_new" in bot.comment(pull)


def test_an_ancestor_is_used_for_a_base_that_has_no_results(bot, hub):
    measured = hub.tip()
    hub.push({"docs.md": ""})
    pull = bot.open(on_a100(b.check(atol=0.05)))
    assert f"those of {measured[:7]} are used instead" in bot.comment(pull)
    assert "loosened" in bot.comment(pull)


def test_a_target_that_never_reports_blocks_until_waived_for_that_commit(bare, hub):
    bare.install(on_a100(), on_ascend(), settings=SETTINGS + ASCEND)
    pull = bare.open(on_a100())
    assert "1 missing result" in bare.comment(pull)
    assert bare.status(pull) == "failure"
    bare.waive_all(pull)
    assert bare.status(pull) == "success"
    bare.push(pull, on_a100())
    assert bare.status(pull) == "failure"


def test_a_shard_that_never_reports_blocks(bot):
    assert "Shard 2/2 sent no results" in bot.comment(bot.open(on_a100(shard=(1, 2))))


@pytest.mark.parametrize(
    ("hours", "job", "state"), [(1, "queued", "pending"), (4, "queued", "failure"), (4, "in_progress", "pending")]
)
def test_the_sweep_reports_a_job_that_no_runner_takes(bare, hub, hours, job, state):
    hub.clock -= timedelta(hours=hours)
    bare.install(on_a100(), on_ascend(), settings=SETTINGS + ASCEND)
    pull = bare.open()
    run = bare.finish(hub.run_of(pull), on_a100())
    run.status, run.conclusion = "in_progress", None
    hub.set_job(run, "measure (ascend-910b, 1/1)", job)
    bare.sweep()
    assert bare.status(pull) == state
    assert ["No runner has taken" in report["body"] for report in bare.reports(pull)] == [True] * (state == "failure")


def test_the_sweep_makes_up_for_a_lost_report_and_leaves_settled_ones_alone(bot, hub):
    settled, lost = bot.open(on_a100()), bot.open()
    bot.finish(hub.run_of(lost), BUG)
    hub.requests.clear()
    bot.sweep()
    assert bot.status(lost) == "failure"
    assert not any(line.endswith(f"/pulls/{settled.number}") for line in hub.requests)


def test_the_sweep_goes_on_past_a_pull_request_that_fails(bot, hub):
    first, second = bot.open(), bot.open()
    for pull in (first, second):
        bot.finish(hub.run_of(pull), BUG)
    hub.fail("GET .*/pulls/1$", 404, message="Not Found")
    assert bot.tolbot(["report"], {"schedule": "37 * * * *"}, permissions("accuracy-report", "report")).exit_code
    assert (bot.status(first), bot.status(second)) == (None, "failure")


def test_a_late_report_for_an_old_commit_changes_nothing(bot, hub):
    pull = bot.open()
    old = bot.finish(hub.run_of(pull), on_a100())
    bot.push(pull)
    bot.report(old)
    assert bot.status(pull) == "pending"
    bot.measure(pull, BUG)
    before = bot.comment(pull)
    bot.report(old)
    assert (bot.comment(pull), bot.status(pull)) == (before, "failure")


def test_a_slow_reporter_fixes_what_it_overwrote(bot, hub):
    pull = bot.open(ROUNDING)
    bot.push(pull)

    def overtake():
        bot.push(pull)
        bot.finish(hub.run_of(pull), BUG)

    hub.fail("PATCH .*/comments", meanwhile=overtake)
    bot.measure(pull, on_a100())
    assert "isn't rounding" in bot.comment(pull)
    assert bot.status(pull) == "failure"


def test_two_reporters_at_once_leave_one_comment(bot, hub):
    pull = bot.open()
    hub.fail("POST .*/comments", meanwhile=lambda: hub.say(pull, ACTIONS_BOT, "<!-- tolbot:report -->\nthe other's"))
    bot.measure(pull, BUG)
    assert "isn't rounding" in bot.comment(pull)


def test_another_workflow_that_takes_the_name_is_ignored(bot, hub):
    pull = bot.open(BUG)
    head = hub.head(pull)
    impostor = hub.add_run("pull_request", pull.repo, pull.branch, head, head)
    impostor.path = ".github/workflows/mine.yml"
    bot.report(bot.finish(impostor, on_a100()))
    bot.reporter({}, "--pr", pull.number)
    assert bot.status(pull) == "failure"


def test_a_pull_request_into_a_lax_branch_cannot_turn_the_commit_green(bot, hub):
    hub.push({"pyproject.toml": ""}, "lax")
    pull = bot.open(on_ascend())
    into_lax = type(pull)(2, pull.author, pull.repo, pull.branch, base="lax")
    hub.pulls[2] = into_lax
    bot.report(hub.run_of(pull))
    assert bot.status(pull) == "failure"


def test_a_closed_pull_request_is_left_alone(bot, hub):
    pull = bot.open()
    bot.finish(hub.run_of(pull), BUG)
    pull.state = "closed"
    bot.reporter({}, "--pr", pull.number)
    assert (hub.comments, hub.statuses) == ({}, [])


def test_the_comment_is_found_behind_300_others(bot, hub):
    pull = bot.open()
    for number in range(300):
        hub.say(pull, "colleague", f"Remark {number}")
    bot.measure(pull, BUG)
    bot.push(pull, on_a100())
    assert "passed" in bot.comment(pull)
    assert len(hub.comments) == 301


@pytest.mark.parametrize("login", ["outsider", "other-app[bot]"])
def test_a_forged_marker_is_neither_edited_nor_believed(bot, hub, login):
    pull = bot.open()
    forged = hub.say(pull, login, "<!-- tolbot:report -->\n**Accuracy: passed**")
    bot.measure(pull, BUG)
    assert forged["body"].endswith("passed**")
    assert "isn't rounding" in bot.comment(pull)


def test_5000_findings_fit_and_can_all_be_approved(bare, hub):
    bare.install()
    tests = [b.case(b.failing(), id=f"tests/test_many.py::test_{'é' * 40}_{n}") for n in range(5000)]
    pull = bare.open(b.results(*tests))
    assert "5,000 tolerance changes" in bare.comment(pull)
    assert "more left out" in bare.comment(pull)
    assert bare.summary.stat().st_size < 1 << 20
    assert "5,000 findings" in bare.approve(pull)
    assert (len(bare.entries(pull)), bare.status(pull)) == (5000, "success")


class Outline(HTMLParser):
    """The tags of a page, and its text outside code."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.prose, self._in_code = [], "", False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self._in_code = tag == "code"

    def handle_endtag(self, tag):
        self._in_code = False

    def handle_data(self, data):
        self.prose += "" if self._in_code else data


def test_names_full_of_markup_and_mentions_stay_text(bare, hub):
    bare.install()
    name = (
        "t.py::t[`|<img src=x>**b** @everyone #1 [a](http://x.invalid) </details>--> ```\n/retest-accuracy\n::error::]"
    )
    check = b.failing(name=name, diagnosis=b.diagnosis(explanation=name))
    pull = bare.open(b.results(b.case(check, id=name)), author="outsider", repo=FORK)
    comment = bare.comment(pull)
    reply = bare.approve(pull, "reason: <script>@everyone</script>")
    for text in (comment, reply):
        page = Outline(cmarkgfm.github_flavored_markdown_to_html(text, cmarkgfm.cmark.Options.CMARK_OPT_UNSAFE))
        assert not {"img", "a", "script"} & set(page.tags)
        assert not re.search(r"@\w|#\d", page.prose)
        assert not re.search(r"(?m)^(/|::)", text)
        assert page.tags.count("td") == page.tags.count("th")


def test_a_merge_group_passes_or_fails_on_its_own_commit(bot, hub):
    pull = bot.open()
    for results, state in ((on_a100(b.check(0.03, atol=0.05)), "success"), (BUG, "failure")):
        group = hub.enqueue(pull)
        bot.report(bot.finish(group, results))
        assert bot.status_of(group.sha) == state
    assert hub.comments == {}


def test_a_merge_group_without_results_fails_even_if_no_event_came(bot, hub):
    group = bot.finish(hub.enqueue(bot.open()))
    bot.sweep()
    assert bot.status_of(group.sha) == "failure"


def test_a_merge_group_keeps_the_waivers_of_the_pull_requests_in_it(bot, hub):
    waived, behind = bot.open(BUG), bot.open(files={"other.py": ""})
    bot.waive_all(waived)
    first = hub.enqueue(waived)
    groups = first, hub.enqueue(behind, behind=first), hub.enqueue(behind)
    for group in groups:
        bot.report(bot.finish(group, BUG))
    assert [bot.status_of(group.sha) for group in groups] == ["success", "success", "failure"]


def test_a_merge_group_is_not_blocked_by_the_failures_of_the_base(bare, hub):
    bare.install(BUG)
    group = hub.enqueue(bare.open())
    bare.report(bare.finish(group, BUG))
    assert bare.status_of(group.sha) == "success"


def test_a_502_after_the_comment_was_posted_does_not_post_it_twice(bot, hub):
    hub.fail("POST .*/comments", 502, after=True)
    pull = bot.open(BUG)
    assert hub.requests.count(f"POST /repos/acme/models/issues/{pull.number}/comments") == 1
    assert bot.status(pull) == "failure"


@pytest.mark.parametrize("request_line", ["POST .*/comments", "POST .*/statuses", "GET .*/zip", "GET .*/pulls/1"])
def test_a_502_before_anything_happened_is_retried(bot, hub, request_line):
    hub.fail(request_line, 502)
    pull = bot.open(BUG)
    assert "isn't rounding" in bot.comment(pull)
    assert bot.status(pull) == "failure"


@pytest.mark.parametrize("request_line", ["POST .*/comments", "GET .*/zip"])
@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [(403, {"Retry-After": 7}, 7), (429, {}, 60), (403, {"x-ratelimit-remaining": 0, "x-ratelimit-reset": 1}, 1)],
)
def test_rate_limits_are_waited_out(bot, hub, pauses, request_line, status, headers, seconds):
    hub.fail(request_line, status, headers=headers, message="API rate limit exceeded", times=2)
    pull = bot.open(BUG)
    assert pauses == [seconds, seconds]
    assert "isn't rounding" in bot.comment(pull)


def test_a_long_rate_limit_is_an_error_and_never_a_verdict(bot, hub, pauses):
    pull = bot.open()
    hub.fail("GET .*/contents/tolerances.json", 403, headers={"Retry-After": 3000}, message="API rate limit exceeded")
    event = shapes.run_event(bot.finish(hub.run_of(pull), on_a100()))
    done = bot.tolbot(["report"], event, permissions("accuracy-report", "report"))
    assert "rate limit exceeded. Try again later" in str(done.exception)
    assert (pauses, hub.statuses) == ([], [])


def test_the_status_is_set_even_where_the_comment_is_refused(bot, hub):
    pull = bot.open()
    hub.fail("POST .*/comments", 403, message="Unable to create comment because issue is locked")
    event = shapes.run_event(bot.finish(hub.run_of(pull), BUG))
    assert "locked" in str(bot.tolbot(["report"], event, permissions("accuracy-report", "report")).exception)
    assert bot.status(pull) == "failure"


def test_a_pass_into_another_branch_is_judged_again_once_the_base_changes(bot, hub):
    """GitHub moves a stacked pull request to main when its parent is merged, and starts no run for that."""
    hub.push({"parent.py": ""}, "parent")
    pull = bot.open(on_a100(b.check(atol=0.05)), base="parent")
    assert hub.statuses[-1][1]["description"] == "Passed (no base results) (into parent)"
    assert not bot.sweep().stdout
    pull.base = "main"
    bot.sweep()
    assert bot.status(pull) == "failure"


@pytest.mark.parametrize("outage", [[], [b.results(target="ascend-910b", problem="The device is absent")]])
def test_an_outage_of_one_target_on_the_base_lets_no_loosening_through(bare, hub, outage):
    whole = bare.install(on_a100(), on_ascend(), settings=SETTINGS + ASCEND)
    bare.finish(hub.push({"later.py": ""}), on_a100(), *outage)
    pull = bare.open(on_a100(), on_ascend(atol=0.05))
    assert bare.status(pull) == "failure"
    assert f"those of {whole.sha[:7]} are used instead" in bare.comment(pull)


def test_a_pass_with_no_comment_still_says_that_a_target_had_no_base(bare, hub):
    bare.install(on_a100(), settings=SETTINGS + ASCEND)
    bare.open(on_a100(), on_ascend())
    assert hub.statuses[-1][1]["description"] == "Passed (partial base results)"
