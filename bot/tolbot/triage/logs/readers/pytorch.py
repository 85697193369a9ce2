"""The messages of `torch.testing.assert_close`, `TestCase.assertEqual` in its wordings since 1.0, and `gradcheck`."""

import re

from tolbot.model.causes import Cause
from tolbot.triage.logs.phrases import Fields, Phrase, from_value_pair, refusal

_BITWISE = "The comparison is exact: integers, booleans or zero tolerances."
_GRADCHECK = "gradcheck found a gradient that disagrees with finite differences. tolerances.json doesn't apply to it."
_NOT_FINITE = "Actual or expected is NaN or infinite."


def _legacy_count(fields: Fields) -> Fields:
    return fields | ({"cause": Cause.NONFINITE, "why": _NOT_FINITE} if fields.pop("nans") else {})


def _reproduced(fields: Fields) -> Fields:
    """Reads the test's name from the command that PyTorch's `TestCase` prints below a failure."""
    words = fields["command"].split()
    # In a quoted or flattened message, more follows the name.
    named = re.search(r"\.py +([A-Z]\w*\.test[\w.-]*\w)", fields["command"])
    name = named[1] if named else words[-1] if words else ""
    return {"test": name.replace(".", "::")} if "test" in name else {}


_CURRENT = [
    Phrase("are not close!", "opens", inexact=True),
    refusal("are not equal!", Cause.EXACT, _BITWISE),
    refusal("are not 'equal'!", Cause.EXACT, _BITWISE),
    Phrase("Mismatched elements: {mismatched} / {total}"),
    Phrase("Greatest absolute difference: {max_abs} at {abs_at:index} (up to {atol} allowed)"),
    Phrase("Greatest relative difference: {max_rel} at {rel_at:index} (up to {rtol} allowed)"),
    Phrase("Greatest absolute difference: {max_abs} (up to {atol} allowed)"),
    Phrase("Greatest relative difference: {max_rel} (up to {rtol} allowed)"),
    # The message was truncated, but after the end of the number.
    Phrase("Greatest absolute difference: {max_abs} at {_:index} (up to {atol} a", truncated=True),
    Phrase("Greatest absolute difference: {max_abs} at {_:index} (up to {atol} …", truncated=True),
    Phrase("Greatest absolute difference: {max_abs} at ", truncated=True),
    Phrase("Greatest relative difference: {max_rel} at "),
    Phrase("Greatest absolute difference: {max_abs}"),
    Phrase("Greatest relative difference: {max_rel}"),
    Phrase("Absolute difference: {max_abs} (up to {atol} allowed)", abs_at="", scalar=True),
    Phrase("Relative difference: {max_rel} (up to {rtol} allowed)", rel_at=""),
    Phrase("Absolute difference: {max_abs}", "adds"),
    Phrase("Relative difference: {max_rel}", "adds"),
    Phrase("Expected {expected} but got ", "adds", lambda fields: {"value": abs(fields["expected"])}),
    Phrase("from the base repo dir: {command:text}", "adds", _reproduced),
    refusal(
        "The values for attribute '{name:text}' do not match", Cause.EXACT, "Actual and expected differ in {name}."
    ),
    refusal("Booleans mismatch: ", Cause.EXACT, "Two booleans differ."),
    refusal("None mismatch: ", Cause.EXACT, "Actual or expected is None."),
    refusal("The (d)types do not match", Cause.EXACT, "Actual and expected differ in dtype."),
    refusal("The length of the sequences mismatch", Cause.EXACT, "The two sequences differ in length."),
    refusal("The keys of the mappings do not match", Cause.EXACT, "The two mappings have different keys."),
    refusal("tensors does not match: ", Cause.EXACT, "The two sparse tensors differ in structure."),
]

_LEGACY = [
    Phrase("Tensors failed to compare as equal", "opens"),
    Phrase("Scalars failed to compare as equal", "opens"),
    Phrase("With rtol={rtol} and atol={atol}, found {mismatched} element(s) (out of {total}) whose"),
    Phrase("margin of error (including {nans} nan comparisons)", "adds", _legacy_count),
    Phrase("The greatest difference was {max_abs} ({actual} vs. {expected})", derive=from_value_pair),
    *(
        Phrase(
            f"Comparing {part}{{actual}} and {{expected}} gives a difference of {{max_abs}}, "
            "but the allowed difference with rtol={rtol} and atol={atol} is only",
            derive=from_value_pair,
        )
        for part in ("", "the real part ", "the imaginary part ")
    ),
    Phrase("Scalars failed to compare as equal! {actual} != {expected}", "opens", from_value_pair, atol=0, rtol=0),
    Phrase(
        "Found {mismatched} different element(s) (out of {total}), with the greatest difference of {max_abs} (",
        cause=Cause.EXACT,
        why=_BITWISE,
    ),
    refusal("is nan and the other isn't", Cause.NONFINITE, _NOT_FINITE, "part"),
    refusal(
        "equality of tensors with different {what:text}.", Cause.EXACT, "Actual and expected differ in {what}.", "part"
    ),
    Phrase(
        "Not within tolerance rtol={rtol} atol={atol} at input[{_:text}] ({actual} vs. {expected}) "
        "and {others} other locations",
        "opens",
        lambda fields: from_value_pair(fields) | {"mismatched": fields["others"] + 1},
    ),
    Phrase("tensor({max_abs}{_:text}) not less than or equal to {atol}", "opens", rtol=0),
]

_GRADIENTS = [
    refusal("Jacobian mismatch for output", Cause.UNVERIFIED, _GRADCHECK),
    refusal("Jacobian computed with forward mode mismatch", Cause.UNVERIFIED, _GRADCHECK),
    refusal("Gradients failed to compare equal for grad output", Cause.UNVERIFIED, _GRADCHECK),
    Phrase("The max per-element difference (slow mode) is: {max_abs}", cause=Cause.UNVERIFIED, why=_GRADCHECK),
    refusal("Backward is not reentrant", Cause.NONDETERMINISTIC, "Two identical backward passes differ."),
]

PHRASES = [*_CURRENT, *_LEGACY, *_GRADIENTS]
