"""Whatever is wrong with an artifact, its target is missing and the comment says why."""

import io
import zipfile

import pytest

from support import builders as b
from support.conversation import on_a100, tolerances_file
from support.fake_github.hub import zipped
from tolbot.github.results import artifacts
from tolbot.model.results_file import dump_results

GOOD = dump_results(on_a100())


def understated():
    """Its directory claims a small member, and its data expands to far more."""
    data = bytearray(zipped(GOOD + b" " * (4 << 20)))
    size = data.rindex(b"PK\x01\x02") + 24
    data[size : size + 4] = len(GOOD).to_bytes(4, "little")
    return bytes(data)


def padded():
    buffer = io.BytesIO(zipped(GOOD))
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.writestr("padding", bytes(2 << 20))
    return buffer.getvalue()


CASES = {
    "large by its listing": (lambda: zipped(GOOD), {"size": 5 << 30}, "too large"),
    "larger than its listing": (padded, {"size": 10}, "too large"),
    "large when expanded": (lambda: zipped(GOOD + b" " * (4 << 20)), {}, "too large"),
    "larger than its directory": (understated, {}, "not a zip file"),
    "bzip2": (lambda: zipped(GOOD, compression=zipfile.ZIP_BZIP2), {}, "not a zip file"),
    "no zip": (lambda: GOOD, {}, "not a zip file"),
    "cut": (lambda: zipped(GOOD)[:-30], {}, "not a zip file"),
    "other member": (lambda: zipped(GOOD, "../results.json"), {}, "not a zip file that holds"),
    "no JSON": (lambda: zipped("<html>@everyone"), {}, "not a valid results file"),
    "NaN": (lambda: zipped(GOOD.replace(b'"max_abs":0.001', b'"max_abs":NaN')), {}, "not a valid results file"),
    "deep": (lambda: zipped('{"a":' + "[" * 100_000), {}, "not a valid results file"),
    "other target": (lambda: zipped(dump_results(on_a100(target="h100"))), {}, "another target or shard"),
    "expired": (lambda: zipped(GOOD), {"expired": True}, "has expired"),
}


@pytest.mark.parametrize(("data", "fields", "words"), CASES.values(), ids=CASES)
def test_a_bad_artifact_is_a_missing_result(bare, hub, monkeypatch, data, fields, words):
    monkeypatch.setattr(artifacts, "MAX_ZIP_BYTES", 1 << 20)
    monkeypatch.setattr(artifacts, "MAX_MEMBER_BYTES", 1 << 20)
    bare.install()
    pull = bare.open()
    bare.upload(hub.run_of(pull), "a100-tf32", data()).update(fields)
    bare.measure(pull)
    assert bare.status(pull) == "failure"
    assert "1 missing result" in bare.comment(pull)
    assert words in bare.comment(pull)


def test_results_that_name_a_made_up_merge_cannot_choose_their_base(bot, hub):
    """The claimed first parent is a commit of the pull request's own, in which the loosening is already made."""

    pull = bot.open(files=tolerances_file(b.entry(0.5)))
    own = hub.head(pull)
    bot.push(pull)
    run = hub.run_of(pull)
    run.sha = hub.store.merge(own, hub.head(pull))
    bot.measure(pull, on_a100())
    assert "loosened" in bot.comment(pull)
