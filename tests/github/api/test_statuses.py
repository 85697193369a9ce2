"""A commit's list of statuses holds the history of every context, not only tolbot's."""

from support.conversation import on_a100
from support.fake_github.hub import UPSTREAM
from tolbot.github.api.client import Client
from tolbot.github.api.names import ProjectNames

OTHER = {"state": "pending", "context": "other/ci"}


def test_a_sweep_finds_its_own_statuses_beneath_those_of_a_busy_ci(bot, hub):
    pull = bot.open(on_a100())
    bot.sweep()
    hub.statuses += [(commit, OTHER) for commit in (hub.head(pull), hub.tip())] * 250
    before = len(hub.statuses)
    assert not bot.sweep().stdout
    assert hub.statuses[before:] == []


def test_no_page_is_fetched_beyond_the_one_that_has_the_status(bot, hub):
    own = {"state": "success", "context": "own"}
    hub.statuses += [(hub.tip(), status) for status in (*[OTHER] * 300, own, *[OTHER] * 150)]
    client = Client.with_token(hub.url, UPSTREAM, hub.token({"statuses": "read"}), ProjectNames())
    assert (client.status(hub.tip(), "own").state, client.requests_sent) == ("success", 2)
    assert client.status(hub.tip(), "absent") is None
