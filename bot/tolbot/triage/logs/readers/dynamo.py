"""The messages of `torch._dynamo.utils.same`, and the statuses of the dynamo benchmarks."""

from tolbot.model.causes import Cause
from tolbot.triage.logs.phrases import Phrase, refusal

_COSINE = "The cosine similarity is {score:.4g}, below 0.99. That check has no tolerance."

PHRASES = [
    Phrase("RMSE (res-fp64): {rmse}, (ref-fp64): {ref_rmse} and shape", "opens", dynamo=True),
    Phrase("RMSE (res-fp64): {rmse}, (ref-fp64): {ref_rmse}", "opens", dynamo=True),
    Phrase("res.dtype: torch.{dtype:text}, multiplier: {multiplier}, tol: {atol}", "adds"),
    Phrase("allclose not within tol={atol}", "opens", lambda fields: fields | {"rtol": fields["atol"]}, dynamo=True),
    Phrase(
        "Similarity score={score}",
        "opens",
        lambda fields: {"why": _COSINE.format(**fields)},
        cause=Cause.EXCESS,
        dynamo=True,
    ),
    refusal("Accuracy failed: uint8 tensor did not match", Cause.EXACT, "Two boolean tensors differ."),
    refusal("IoU accuracy failed", Cause.EXACT, "Two boolean masks differ."),
    refusal("Accuracy failed (<class", Cause.EXACT, "Two values that must be equal differ."),
    refusal("Accuracy failed (numpy)", Cause.EXACT, "Two values that must be equal differ."),
    refusal("dtype mismatch torch.", Cause.EXACT, "Actual and expected differ in dtype."),
]

PASSED = ("pass", "PASS", "pass_due_to_skip")
UNREPEATABLE = ("eager_two_runs_differ", "eager_variation")
INACCURATE = ("fail_accuracy", "FAIL", "INCORRECT")
FAILED = (
    *INACCURATE,
    *("not_bitwise_equivalent", "fail_to_run", "OOM", "timeout", "TIMEOUT"),
    *("eager_1st_run_OOM", "eager_1st_run_fail", "eager_2nd_run_OOM", "eager_2nd_run_fail"),
    *("model_fail_to_load", "eager_fail_to_run"),
)
