"""The messages of kernel libraries' own comparators: nvFuser, Liger-Kernel and torch_npu."""

from tolbot.model.causes import Cause
from tolbot.triage.logs.phrases import Fields, Phrase, refusal


def _element(fields: Fields) -> Fields:
    return {"elements": [(fields["actual"], fields["expected"])]}


_NVFUSER = [
    Phrase("Validation error in output", "opens"),
    Phrase("Detected max abs error of: {max_abs}"),
    Phrase("Detected abs error of: {max_abs}"),
    Phrase("absolute tolerance was set to {atol}", "adds", scaled=True),
    Phrase("relative tolerance set to {rtol}", "adds"),
    refusal("Values are not equal and are not a floating type", Cause.EXACT, "The comparison is exact.", "part"),
    Phrase("Max error: {max_abs}, Absolute tolerance: {atol}, Relative tolerance: {rtol}", "opens", scaled=True),
    Phrase(
        "Max error: tensor({max_abs}{_:text}), Absolute tolerance: {atol}, Relative tolerance: {rtol}",
        "opens",
        scaled=True,
    ),
    refusal("Mismatch in reference and fusion output values", Cause.EXACT, "The comparison is exact."),
]

_LIGER = [
    Phrase("Number of mismatched elements: {mismatched}", "opens"),
    Phrase("tensor1[{_:text}] = {actual}, tensor2[{_:text}] = {expected}", "adds", _element),
    refusal("Input tensors must have the same shape", Cause.EXACT, "Actual and expected differ in shape."),
]

_TORCH_NPU = [
    refusal("Error: result error", Cause.UNVERIFIED, "torch_npu's assertRtolEqual prints no numbers."),
    refusal("Error: shape error", Cause.EXACT, "Actual and expected differ in shape."),
    refusal("Error: dtype error", Cause.EXACT, "Actual and expected differ in dtype."),
]

PHRASES = [*_NVFUSER, *_LIGER, *_TORCH_NPU]
