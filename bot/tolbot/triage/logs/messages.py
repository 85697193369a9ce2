"""Finds the phrases in a text, and joins those that belong together into messages."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from tolbot.model.causes import Cause
from tolbot.triage.logs.phrases import Fields, Phrase, possible_phrases
from tolbot.triage.logs.readers import (
    aiter,
    asserts,
    bounds,
    dynamo,
    executorch,
    gtest,
    kernel_libraries,
    numpy_testing,
    onnxruntime,
    pytorch,
    ratio_rule,
    transformer_engine,
)
from tolbot.triage.logs.records import Message
from tolbot.triage.logs.unescape import unquoted_messages

_READERS = (
    *(pytorch, numpy_testing, dynamo, gtest, kernel_libraries, onnxruntime, asserts, bounds, ratio_rule),
    *(executorch, transformer_engine, aiter),
)
PHRASES = [phrase for reader in _READERS for phrase in reader.PHRASES]
# If a test reports more comparisons than this, only the worst are kept.
MOST_MESSAGES = 10
# Every message holds one of these. Long texts are searched only near them.
_CUES = (
    "iffer",
    "ismatch",
    "olerance",
    "AssertionE",
    "RMSE",
    "Similarity",
    "ccuracy fail",
    "are not ",
    "±",
    "False =",
    "assert ",
    " tol=",
    "checkAllclose",
    "delta details",
    "close enough",
    "CHECK FAILED",
)
_BEFORE, _AFTER = 1000, 4000
# What may lie between an assert's own message and pytest's explanation of it: the rest of a line, and a wrap.
_JUST_ABOVE = re.compile(r"(?!.*Error)[^\n]{0,200}+(?:\n[^\n]{1,200}+)?\s*", re.DOTALL)
_NUMERIC_FIELDS = ("mismatched", "total", "max_abs", "max_rel", "atol", "rtol", "rmse", "ref_rmse", "multiplier")


def read_messages(text: str, phrases: Sequence[Phrase] = PHRASES) -> list[Message]:
    """Returns each failed comparison that the text reports."""
    texts = (unquoted_messages(text[start:end]) for start, end in regions(text))
    return [_complete(fields) for text in texts for fields in _join(text, phrases)]


def regions(text: str) -> list[tuple[int, int]]:
    """Returns (start, end) for each stretch of the text that may hold a message."""
    if len(text) <= _AFTER:
        return [(0, len(text))]
    hits = []
    for cue in _CUES:
        at = text.find(cue)
        while at >= 0:
            hits.append(at)
            at = text.find(cue, at + _BEFORE)
    found: list[tuple[int, int]] = []
    for at in sorted(hits):
        start = found.pop()[0] if found and at - _BEFORE <= found[-1][1] else max(at - _BEFORE, 0)
        # A region ends with its line, so that no number is truncated.
        end = text.find("\n", at + _AFTER, at + 2 * _AFTER)
        found.append((start, end if end > 0 else at + 2 * _AFTER))
    return found


def _join(text: str, phrases: Sequence[Phrase]) -> Iterator[Fields]:
    """Yields the fields of each message, merged from consecutive phrases according to their roles."""
    likely = possible_phrases(phrases, text)
    found = [(start, end, phrase.role, fields) for phrase in likely for start, end, fields in phrase.find(text)]
    # Of phrases that overlap, the first counts; of those that start together, the one that tells most.
    found.sort(key=lambda item: (item[0], -len(item[3]), -item[1]))
    message: Fields | None = None
    reached = 0
    for start, end, role, fields in found:
        if start < reached:
            continue
        if role == "explains" and not (
            message and "sides" not in message and _JUST_ABOVE.fullmatch(text, reached, start)
        ):
            role = "opens"
        apart = start - reached > _AFTER
        if message is not None and (apart or role == "opens" or (role == "part" and _conflict(message, fields))):
            yield message
            message = None
        if message is not None or role != "adds":
            message, reached = message or {}, end
            for name, value in fields.items():
                if name in ("elements", "limits", "rows"):
                    message.setdefault(name, []).extend(value)
                elif name in ("cause", "why") or name not in message:
                    message[name] = value
    if message is not None:
        yield message


def _conflict(message: Fields, fields: Fields) -> bool:
    """Returns whether a phrase states a number again, differently, which means that it belongs to the next message."""
    return any(
        name in message and name in fields and repr(message[name]) != repr(fields[name]) for name in _NUMERIC_FIELDS
    )


def _complete(fields: Fields) -> Message:
    """Builds the message, adding what follows from the stated numbers. A stated number always wins."""
    derived = {"max_abs": fields.get("rounded_abs")} | _from_elements(fields)
    if fields.get("call"):
        derived |= {"atol": fields.get("call_atol"), "rtol": fields.get("call_rtol")}
    if "abs_at" in fields and fields["abs_at"] == fields.get("rel_at") and fields["max_rel"] > 0:
        derived["value"] = fields["max_abs"] / fields["max_rel"]
    if fields.get("limits"):
        derived |= {"atol": max(fields["limits"]), "rtol": 0}
    if fields.get("rows"):
        worst = max(fields["rows"], key=lambda row: (math.isnan(row[0]), row[0]))
        derived |= dict(zip(("max_abs", "value", "atol"), worst, strict=True))
    if fields.get("integers") and isinstance(derived.get("value", 0), int):
        derived |= {"cause": Cause.EXACT, "why": "The operands are integers."}
    known = {
        name: value for name, value in (derived | fields | bounds.bound_fields(fields)).items() if value is not None
    }
    for name in ("mismatched", "total"):
        if not isinstance(known.get(name), int) or not 0 <= known[name] < 2**63:
            known.pop(name, None)
    for name in (*_NUMERIC_FIELDS[2:], "value", "largest"):
        if name in known:
            known[name] = abs(float(known[name]))
    return Message(**{name: known[name] for name in Message.__struct_fields__ if name in known})


def _from_elements(fields: Fields) -> Fields:
    """Derives the greatest absolute difference and its expected value from the printed elements.

    The worst of the printed elements is the worst of all only where every mismatch was printed.
    """
    elements = fields.get("elements", [])
    actual, expected = fields.get("actual_values"), fields.get("expected_values")
    whole = len(elements) == fields.get("mismatched")
    if actual and expected and len(actual) == len(expected) == fields.get("total", len(actual)):
        elements, whole = list(zip(actual, expected, strict=True)), True
    differences = [(abs(got - wanted), abs(wanted)) for got, wanted in elements if repr(got) != repr(wanted)]
    if not all(math.isfinite(difference) for difference, _ in differences):
        return {"cause": Cause.NONFINITE, "why": "Actual or expected is NaN or infinite."}
    if not differences or not whole:
        return {}
    stated = fields.get("max_abs")
    # numpy 2 states the greatest difference among the mismatches, which need not be the greatest of all.
    difference, value = max(differences) if stated is None else min(differences, key=lambda d: abs(d[0] - stated))
    return {"max_abs": difference, "value": value}


def stated_fields(message: Message) -> frozenset[tuple[str, str]]:
    """Returns the numbers and the cause that a message states, in a form in which NaN equals itself."""
    values = ((name, getattr(message, name)) for name in (*_NUMERIC_FIELDS, "cause"))
    return frozenset((name, repr(value)) for name, value in values if value is not None)


def distinct(messages: Iterable[Message]) -> tuple[Message, ...]:
    """Returns the worst messages, without repeats and without shortened copies such as the first line alone."""
    unique = {stated_fields(message): message for message in reversed(list(messages))}
    kept = set(sorted(unique, key=lambda key: _severity(unique[key]), reverse=True)[:MOST_MESSAGES])
    return tuple(unique[key] for key in reversed(unique) if key in kept and not any(key < other for other in kept))


def _severity(message: Message) -> tuple[bool, float]:
    """Returns a sort key: whether the message rules a tolerance out, then the size of its error."""
    error = message.max_abs or message.rmse or 0.0
    return message.cause is not None or not math.isfinite(error), error if math.isfinite(error) else 0.0
