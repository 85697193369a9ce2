"""What counts as a command."""

import random

import pytest

from support.conversation import on_a100
from tolbot.github.pulls.commands import APPROVE, RETEST, Approve, Mistake, Retest, parse_command

DIGEST = "7c1e09ab52d4"


@pytest.mark.parametrize(
    ("body", "command"),
    [
        (RETEST, Retest()),
        (f"Flaky?\r\n  {RETEST} `a100-tf32` \r\n", Retest("a100-tf32")),
        (f"> {APPROVE} {DIGEST}\n\n{RETEST}", Retest()),
        (f"<pre>x</pre>\n\n{RETEST}\n{RETEST}", Retest()),
        (f"{APPROVE} {DIGEST}\nThanks!", Approve(DIGEST)),
        (
            f"{APPROVE} {DIGEST} `0123456789`, abcdefabcd Reason: uses `a*b`, see *notes*: 2",
            Approve(DIGEST, ("0123456789", "abcdefabcd"), "uses `a*b`, see *notes*: 2"),
        ),
    ],
)
def test_commands(body, command):
    assert parse_command(body) == command


@pytest.mark.parametrize(
    "frame",
    [
        "> {}",
        "> quoted\n{}",
        "```\n{}\n```",
        "~~~sh\n{}",
        "    {}",
        "`{}`",
        "`a span\n{}`",
        "- {}",
        "# {}",
        "~~{}~~",
        "*{}*",
        "[{}](http://x.invalid)",
        "![{}](x.png)",
        "<!--\n{}\n-->",
        "text <!--\n{}\n-->",
        "<pre>\n\n{}\n\n</pre>",
        "<blockquote>\n\n{}\n\n</blockquote>",
        "say <code>\n{}\n</code>",
        "You could say {}",
    ],
)
def test_quotes_and_code_are_only_text(frame):
    assert parse_command(frame.format(f"{APPROVE} {DIGEST}")) is None


@pytest.mark.parametrize("body", ["/approve", "/retest", "/retest-required", "/usr/bin/python", "/", ""])
def test_other_bots_commands_are_left_alone(body):
    assert parse_command(body) is None


@pytest.mark.parametrize(
    ("body", "meant"),
    [
        ("/retest-acuracy", RETEST),
        ("/RETEST-accuracyX", RETEST),
        (f"{RETEST} a100 please", RETEST),
        (f"/approve-tolerance {DIGEST}", APPROVE),
        (APPROVE, APPROVE),
        (f"{APPROVE} {DIGEST[:7]}", APPROVE),
        (f"{APPROVE} {DIGEST} because I say so", APPROVE),
        (f"{APPROVE} {DIGEST} reason: {'x' * 501}", APPROVE),
        (f"{APPROVE} {DIGEST}\n{RETEST}", APPROVE),
    ],
    ids=lambda value: value[:45],
)
def test_mistakes(body, meant):
    found = parse_command(body)
    assert isinstance(found, Mistake)
    assert found.intended == meant


def test_no_mix_of_markup_lets_a_fenced_command_out():
    pieces = ["\n", "\n\n", "> ", "`", "<code>", "</code>", "<!--", "-->", "- ", "    ", "*", "[", "](", "\\", "\0"]
    generator = random.Random(0)
    for _ in range(300):
        before, after = ("".join(generator.choices(pieces, k=8)) for _ in range(2))
        assert parse_command(f"~~~\n{before}\n{RETEST}\n{after}\n~~~\n{after}") is None


def test_a_mistake_gets_a_short_reply_and_chatter_gets_no_request(bot, hub):
    pull = bot.open(on_a100())
    assert bot.say(pull, "outsider", "/retest-acuracy") == (
        "There is no command `/retest-acuracy`. Nothing was done. The form is `/retest-accuracy [TARGET]`."
    )
    hub.requests.clear()
    assert bot.say(pull, "admin", f"> {RETEST}") is None
    assert bot.say(pull, "other-app[bot]", RETEST) is None
    assert hub.requests == []
