"""The line behind a difference in float64. A comment `# <name>` marks the line that a case must be led to."""

import copy
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from tolbot.shadow.analysis.interpreter import OutOfTimeError
from tolbot.shadow.direct import diagnose
from tolbot.shadow.locating import locator
from tolbot.shadow.locating.side_runs import SideRuns

pytestmark = pytest.mark.quick
LINES = Path(__file__).read_text().splitlines()


@pytest.fixture(autouse=True)
def no_search_raises(monkeypatch):
    """A run swallows a search's exception, which would leave these tests a missing suspect and no traceback."""
    original = locator.FaultLocator.with_suspects

    def with_suspects(*args):
        try:
            return original(*args)
        except OutOfTimeError:
            raise
        except Exception as error:
            pytest.fail(repr(error))

    monkeypatch.setattr(locator.FaultLocator, "with_suspects", with_suspects)


def marked(name):
    (line,) = (number for number, text in enumerate(LINES, 1) if text.endswith(f"# <{name}>"))
    return line


def verdict_on(case, tries_edits=True):
    torch.manual_seed(0)
    (verdict,) = diagnose(case, tries_edits=tries_edits)
    return verdict


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-7, rtol=0)


def first(verdict):
    return verdict.suspects[0].line, verdict.suspects[0].evidence


def rms_norm(x, eps):
    power = x.square().mean(-1, keepdim=True)
    scale = torch.rsqrt(power + eps)  # <epsilon>
    return x * scale


def with_a_default(x, eps=3e-3):  # <default>
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def attention(q, k, v):
    scores = q @ k.mT / 4
    weights = (scores - scores.amax(-1, keepdim=True)).exp2()  # <operator>
    return weights @ v / weights.sum(-1, keepdim=True)


def causal(q, k, v):
    at = torch.arange(len(q))
    scores = q @ k.mT / 4
    hidden = at[:, None] + 1 < at  # <mask>
    return scores.masked_fill(hidden, -math.inf).softmax(-1) @ v


def in_place(x, y):
    out = x.exp()
    out.sub_(y)  # <in_place>
    return out.tanh()


def twice_scaled(x, w):
    hidden = (x @ w).tanh()
    hidden = hidden * w[0]  # <extra>
    return hidden @ w


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        slope = gate * (1 + x * (1 + gate))  # <backward>
        return grad * slope


def gradient(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x), x, torch.linspace(1, 2, x.numel()).view(x.shape))[0]


def variance_norm(x, correction):
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) / (x.shape[-1] - correction) + 1e-6)  # <training>


def train(correction):
    torch.manual_seed(0)
    layer, x, losses = nn.Linear(8, 16), randn(4, 8), []
    optimizer = torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9)
    for _ in range(3):
        loss = variance_norm(layer(x), correction).tanh().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def average(x):
    count = x.shape[-1] * 2  # <variable>
    total = x.exp().sum(-1)
    return total / count


def rotated(x):
    positions = torch.arange(len(x))  # <cached>
    return x * (positions[:, None] * 0.3).cos()


def sdpa(q, k, v, **options):
    return F.scaled_dot_product_attention(q[None], k[None], v[None], **options)[0]


REPAIRS = {
    "epsilon": (lambda: close(rms_norm(x := randn(4, 16), 1e-3), F.rms_norm(x, (16,), eps=1e-5)), "0.001", "1e-05"),
    "operator": (lambda: close(attention(*(qkv := randn(3, 8, 16))), sdpa(*qkv)), "exp2", "exp"),
    "mask": (lambda: close(causal(*(qkv := randn(3, 8, 16))), sdpa(*qkv, is_causal=True)), "1", "0"),
    "in_place": (lambda: close(in_place(x := randn(32), y := randn(32)), (y + x.exp()).tanh()), "sub", "add"),
    "extra": (lambda: close(twice_scaled(x := randn(4, 8), w := randn(8, 8)), (x @ w).tanh() @ w), "mul", ""),
    "backward": (lambda: close(gradient(Swish.apply, x := randn(4, 8)), gradient(F.silu, x)), None, None),
    "variable": (lambda: close(average(x := randn(8, 12)), x.exp().mean(-1)), "24", "12"),
    "cached": (lambda: close(rotated((x := randn(9, 4))[6:]), rotated(x)[6:]), "positions", "positions + 6"),
    "training": (lambda: close(train(1), train(0)), "15", "16"),
}


@pytest.mark.parametrize("name", REPAIRS)
def test_the_first_suspect_is_the_faulty_line(name):
    case, old, new = REPAIRS[name]
    verdict = verdict_on(case)
    assert (verdict.cause, verdict.suspects[0].line) == ("logic", marked(name))
    assert verdict.suspects[0].source == LINES[marked(name) - 1].strip()
    if old:
        assert (verdict.repair.line, verdict.repair.old, verdict.repair.new) == (marked(name), old, new)


def test_a_repair_is_worded_as_a_proof():
    assert verdict_on(REPAIRS["epsilon"][0]).suspects[0].text == (
        f"With 1e-05 in place of 0.001 at test_suspects.py:{marked('epsilon')}, both sides agree in float64."
    )


def test_the_line_where_the_number_is_written_comes_second():
    verdict = verdict_on(lambda: close(with_a_default(x := randn(4, 16)), F.rms_norm(x, (16,), eps=1e-5)))
    assert [(s.line, s.evidence) for s in verdict.suspects] == [
        (marked("default") + 1, "repair"),
        (marked("default"), "literal"),
    ]


def test_a_constant_that_only_makes_up_for_a_later_fault_is_no_repair():
    def scaled(x, y):
        hidden = (x * 1.5) * y
        return hidden * y  # <unscaled>

    verdict = verdict_on(lambda: close(scaled(x := randn(32), y := randn(32)), (x * 1.5) * y * (y + y)))
    assert verdict.repair is None and marked("unscaled") in [suspect.line for suspect in verdict.suspects]


def test_matching_alone_names_the_line_and_proves_nothing():
    verdict = verdict_on(REPAIRS["epsilon"][0], tries_edits=False)
    assert (first(verdict), verdict.repair) == ((marked("epsilon"), "first-difference"), None)
    assert verdict.parts_at.line == marked("epsilon")
    assert (verdict.suspects[1].line, verdict.suspects[1].evidence) == (marked("epsilon") - 1, "last-agreement")


def test_a_number_that_nobody_would_type_is_only_a_hint():
    def gate(x):
        return x.tanh() * 0.7  # <fitted>

    verdict = verdict_on(lambda: close(gate(x := randn(32)), x.tanh() / math.pi))
    assert (first(verdict), verdict.repair) == ((marked("fitted"), "fitted"), None)


def test_no_number_is_fitted_to_a_loss():
    def loss(x, y):
        hidden = (x * 1.5).tanh()
        return (hidden * x).sum()  # <loss>

    verdict = verdict_on(lambda: close(loss(x := randn(32), y := randn(32)), ((x * 1.5).tanh() * y).sum()))
    assert (first(verdict), verdict.repair) == ((marked("loss"), "first-difference"), None)


def test_a_builtin_gradient_has_the_line_of_its_forward_call():
    def normalised(x):
        weights = x.exp()
        return weights / weights.sum(-1, keepdim=True).detach()  # <detached>

    def right(x):
        weights = x.exp()
        return weights / weights.sum(-1, keepdim=True)

    verdict = verdict_on(lambda: close(gradient(normalised, x := randn(4, 8)), gradient(right, x)))
    assert verdict.suspects[0].line in (marked("detached") - 1, marked("detached"))
    assert "in the backward pass of" in verdict.suspects[0].text


def test_an_input_that_is_never_read_points_at_the_last_line_that_agrees():
    def block(x, weight, bias):
        hidden = x @ weight.T  # <no_bias>
        return F.gelu(hidden)

    def case():
        x, weight, bias = randn(4, 8), randn(8, 8), randn(8)
        close(block(x, weight, bias), F.gelu(F.linear(x, weight, bias)))

    assert first(verdict_on(case)) == (marked("no_bias"), "last-agreement")


def test_rows_that_only_one_side_computes_are_no_difference():
    def layers(x, w, wrong):
        hidden = (x @ w).tanh()
        hidden = (hidden @ w).sin()
        return hidden * (x if wrong else hidden)  # <batch>

    def case():
        x, w = randn(6, 8), randn(8, 8)
        close(layers(x, w, True)[:2], layers(x[:2], w, False))

    assert first(verdict_on(case)) == (marked("batch"), "first-difference")


def test_another_result_that_agrees_clears_the_steps_behind_it():
    def two_results(x, w):
        weights = (x @ w).exp()
        total = weights.sum(-1, keepdim=True)
        return weights / total, total.log() * x  # <related>

    def case():
        x, w = randn(4, 8), randn(8, 8)
        scores = x @ w
        _, expected = scores.softmax(-1), scores.logsumexp(-1, keepdim=True) * w[0]
        close(two_results(x, w + 0)[1], expected)

    assert verdict_on(case).suspects[0].line == marked("related")


def test_one_layers_own_constant_is_repaired_and_its_module_named():
    def case():
        reference = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(8, 8), nn.LayerNorm(8))))
        model = copy.deepcopy(reference)
        model[3].eps = 1e-3
        close(model(x := randn(4, 8)), reference(x))

    verdict = verdict_on(case)
    assert (verdict.suspects[0].module, verdict.repair.old, verdict.repair.new) == ("3", "0.001", "1e-05")


def against_stored(function, scale=2):
    def case():
        out = function(torch.tensor([1.0, 2.0, 3.0, 5.0]) * scale)
        torch.testing.assert_close(out, torch.tensor([0.320256, 0.640513, 0.960769, 1.601282]), atol=1e-6, rtol=0)

    return verdict_on(case)


def test_against_stored_values_the_code_is_repaired_and_not_the_tests_input():
    verdict = against_stored(lambda x: rms_norm(x, 0.5))
    assert (verdict.repair.line, verdict.repair.old, verdict.repair.new) == (marked("epsilon"), "0.5", "0")
    assert verdict.suspects[0].text.endswith("`out` matches the stored values.")


def test_against_stored_values_with_no_repair_the_functions_are_listed():
    def flipped(x):
        return rms_norm(x, 1e-9).flip(0).cumsum(0)  # <listed>

    verdict = against_stored(flipped)
    assert verdict.repair is None
    assert [(s.line, s.evidence) for s in verdict.suspects] == [
        (marked("epsilon") + 1, "computed-result"),
        (marked("listed"), "computed-result"),
    ]


def test_a_side_is_repaired_against_numpy():
    def case():
        x = randn(4, 16)
        array = x.double().numpy()
        expected = torch.from_numpy(array / ((array**2).mean(-1, keepdims=True) + 1e-3) ** 0.5)
        close(rms_norm(x, 1e-2).double(), expected)

    repair = verdict_on(case).repair
    assert (repair.line, repair.old, repair.new) == (marked("epsilon"), "0.01", "0.001")


def test_a_gradient_shares_the_line_that_repairs_its_forward_pass():
    def case():
        x = randn(4, 16)
        close(gradient(lambda x: rms_norm(x, 1e-3), x), gradient(lambda x: F.rms_norm(x, (16,), eps=1e-5), x))

    def both():
        x, y = (each.clone().requires_grad_() for each in [randn(4, 16)] * 2)
        out, expected = rms_norm(x, 1e-3), F.rms_norm(y, (16,), eps=1e-5)
        close(*torch.autograd.grad([out[0, 0], expected[0, 0]], [x, y]))
        close(out, expected)

    assert first(verdict_on(case)) == (marked("epsilon"), "repair")
    verdicts = diagnose(both, tries_edits=True)
    assert [first(verdict) for verdict in verdicts] == [(marked("epsilon"), "repair")] * 2


def test_an_edit_that_would_break_a_result_which_agrees_is_no_repair():
    def two_gradients(a, b, grad):
        grad = grad * 1.5
        return grad * b.tanh(), grad * a.tanh()  # <sibling>

    def case():
        a, b, grad = randn(3, 32)
        scaled = grad * 1.5
        expected, _ = scaled * b.tanh() * 2, scaled * a.tanh()
        close(two_gradients(a, b, grad)[0], expected)

    verdict = verdict_on(case)
    assert (verdict.suspects[0].line, verdict.repair) == (marked("sibling"), None)


def test_a_count_that_agrees_clears_nothing():
    def case():
        x, labels = randn(6, 16), torch.arange(6)
        sides = rms_norm(x.clone().requires_grad_(), 1e-3), F.rms_norm(x.clone().requires_grad_(), (16,), eps=1e-5)
        for logits in sides:  # The backward pass reads the number of labels, which follows from the logits' step.
            F.cross_entropy(logits, labels).backward()
        close(*sides)

    assert first(verdict_on(case, tries_edits=False)) == (marked("epsilon"), "first-difference")


def test_rounding_is_not_searched(monkeypatch):
    monkeypatch.setattr(locator, "search", lambda *_, **__: pytest.fail("searched"))
    verdict = verdict_on(lambda: close(rms_norm((x := randn(4, 16)).half(), 1e-3).float(), rms_norm(x, 1e-3)))
    assert (verdict.cause, verdict.suspects) == ("rounding", [])


@pytest.mark.parametrize(("method", "suspects"), [("edited", ["first-difference"]), ("watch", [])])
def test_a_search_that_runs_out_of_time_keeps_the_verdict_and_what_it_found(monkeypatch, method, suspects):
    def late(*_):
        raise OutOfTimeError

    monkeypatch.setattr(SideRuns, method, late)
    verdict = verdict_on(REPAIRS["epsilon"][0])
    assert (verdict.reason, [s.evidence for s in verdict.suspects[:1]]) == ("twins-differ", suspects)


def test_a_step_that_the_line_does_not_show_is_described():
    def case():
        x, stale, fresh = randn(32), torch.ones(32, requires_grad=True), torch.ones(32, requires_grad=True)
        for batch in (randn(32), x):
            (stale * batch).sin().sum().backward()
        (fresh * x).sin().sum().backward()
        close(stale.grad, fresh.grad)

    assert verdict_on(case).suspects[0].text.startswith("Without the accumulation into an earlier `.grad` at")
    dropped = verdict_on(lambda: close(F.dropout((x := randn(32)).exp(), 0.5), x.exp()))
    assert dropped.suspects[0].text.startswith("Without the `mul` inside `dropout` at")


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        (lambda x: x.pow(2), lambda x: x.pow(2) / 2),
        (lambda x: x.tanh().exp(), lambda x: x.tanh().exp2() / math.log(2)),
        (lambda x: x.sub(x.sin(), alpha=0.1).detach() * x, lambda x: (x.sin() - x).detach() * x),
    ],
)
def test_an_edit_that_the_source_could_not_make_is_no_repair(wrong, right):
    verdict = verdict_on(lambda: close(gradient(wrong, x := randn(32)), gradient(right, x)))
    assert verdict.suspects and verdict.repair is None


def test_an_optimizer_that_writes_lists_in_place_is_repaired():
    def stepped(weights, grad, decay):
        weights = nn.Parameter(weights.clone())
        weights.grad = grad
        torch.optim.SGD([weights], 0.1, weight_decay=decay, foreach=True).step()  # <foreach>
        return weights.detach()

    repair = verdict_on(lambda: close(stepped(w := randn(32), g := randn(32), 0.03), stepped(w, g, 0.02))).repair
    assert (repair.line, repair.old, repair.new) == (marked("foreach"), "0.03", "0.02")


def test_an_operator_whose_first_result_is_absent_has_a_suspect():
    def case():
        x, weight = randn(3, 2, 5), randn(2, 2, 3)
        wrong = gradient(lambda w: F.conv1d(x.flip(-1), w)[:2], weight)  # <conv>
        close(wrong, gradient(lambda w: F.conv1d(x, w)[:2], weight))

    assert first(verdict_on(case)) == (marked("conv"), "first-difference")


def test_a_second_bug_in_a_test_has_its_own_line():
    def tripled(x):
        return x.tanh() * 3  # <second>

    def case():
        x = randn(4, 16)
        out, expected = rms_norm(x, 1e-4), F.rms_norm(x, (16,), eps=1e-5)
        close(out, expected)
        close(tripled(out), expected.tanh() * 2)

    torch.manual_seed(0)
    lines = [verdict.suspects[0].line for verdict in diagnose(case, tries_edits=True)]
    assert lines == [marked("epsilon"), marked("second")]


def test_a_later_result_that_hides_the_fault_clears_nothing():
    def shifted(x):
        return x.tanh() + 0.5  # <hidden>

    def case():
        out, expected = shifted(x := randn(4, 8)), x.tanh() + 0.25
        torch.testing.assert_close(out.softmax(-1), expected.softmax(-1))
        close(out, expected)

    assert first(verdict_on(case)) == (marked("hidden"), "repair")


def test_a_loops_repair_says_which_call_it_is_for():
    def case():
        for eps in (1e-3, 1e-2):
            close(rms_norm(x := randn(4, 16), 1e-3), F.rms_norm(x, (16,), eps=eps))

    assert verdict_on(case).suspects[0].text.endswith("agree in float64 in the check's first failing call.")


def test_a_number_that_is_typed_on_two_lines_is_no_single_repair():
    def twice(x):
        x = (x * 1.25).tanh()
        return (x * 1.25).sin()

    verdict = verdict_on(lambda: close(twice(x := randn(32)), ((x * 1.5).tanh() * 1.5).sin()))
    assert (verdict.repair, "and on 1 more line" in verdict.suspects[0].text) == (None, True)


def test_a_complex_step_can_be_left_out():
    def case():
        x, y = randn(2, 16, dtype=torch.complex64)
        close((x.sin() * y).exp(), x.sin().exp())

    assert verdict_on(case).repair.old == "mul"
