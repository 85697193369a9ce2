"""`check_model` outside any tolbot session. Nothing here needs a C++ compiler."""

import copy
import itertools
from functools import partial

import pytest
import torch
from torch import nn

import tolbot
from support.networks import T5, ResNet

TRACED = partial(torch.compile, backend="aot_eager")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def mlp(*middle):
    return nn.Sequential(nn.Linear(16, 32), *middle, nn.Linear(32, 4))


def unchanged(model):
    return model


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_training_compares_everything_by_name_and_leaves_the_model_alone():
    model, x = mlp(nn.BatchNorm1d(32), nn.Dropout(0.3)).eval(), torch.randn(64, 16, requires_grad=True)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = tolbot.check_model(model, x, compile=TRACED, train=True, loss=lambda output: output.square().mean())
    assert set(result.ratios) >= {
        "['output']",
        "['loss']",
        "['input_grad'][0]",
        "['grad']['0.weight']",
        "['updated']['3.bias']",
        "['buffer']['1.running_var']",
    }
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert (model.training, x.grad, model[0].weight.grad) == (False, None, None)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_wrong_backward_fails_only_in_training():
    model, x = mlp(Apply(torch.tanh)), torch.randn(64, 16)
    wrong = copy.deepcopy(model)
    wrong[1] = Apply(lambda x: x.tanh().detach() + 1.01 * (x.tanh() - x.tanh().detach()))
    tolbot.check_model(model, x, candidate=wrong)
    with pytest.raises(AssertionError, match=r"\['grad'\]\['0.weight'\]: needs multiplier") as failure:
        tolbot.check_model(model, x, candidate=wrong, train=True)
    assert "['output']" not in str(failure.value)


def test_keyword_inputs_and_nested_outputs():
    def model(x, scale):
        return {"hidden": (x.exp() * scale, x.sin()), "cache": object()}

    def wrong(x, scale):
        return {"hidden": (x.exp() * scale, x.sin() * 1.001)}

    with pytest.raises(AssertionError, match=r"reference\.\n\['output'\]\['hidden'\]\[1\]: needs"):
        tolbot.check_model(model, {"x": torch.randn(100), "scale": 3}, candidate=wrong)


def test_a_cast_inside_the_model_does_not_reach_the_float64_run():
    x, table = torch.randn(100), torch.randn(100)
    result = tolbot.check_model(lambda x: (x.float() / 3).to(torch.float32) * table, x, device="cpu")
    assert torch.equal(result.float64, x.double() / 3 * table.double())


def test_sampling_draws_the_same_numbers_in_float64():
    result = tolbot.check_model(lambda x: x + torch.randn_like(x), torch.randn(100), compile=unchanged)
    assert result.ratios["['output']"].ref_rmse < 1e-6


def test_a_reference_that_draws_other_numbers_is_refused():
    with pytest.raises(tolbot.CannotCheckError, match="other random numbers"):
        tolbot.check_model(lambda x: x + torch.empty_like(x).normal_(), torch.randn(100), compile=unchanged)


def test_no_weaker_rule_stands_in_for_float64():
    def kernel(x):
        if x.dtype == torch.float64:
            raise RuntimeError("no kernel for Double")
        return x

    with pytest.raises(tolbot.CannotCheckError, match=r"cannot run in float64 .*no kernel for Double"):
        tolbot.check_model(mlp(Apply(kernel)), torch.randn(4, 16))


def test_a_model_that_cannot_run_at_all_raises_its_own_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        tolbot.check_model(mlp(), torch.randn(4, 3))


def test_eager_runs_that_differ_stop_the_check():
    calls = itertools.count()
    with pytest.raises(tolbot.CannotCheckError, match="not repeatable"):
        tolbot.check_model(lambda x: x + 1e-6 * next(calls), torch.randn(10), candidate=pytest.fail)


def test_a_model_that_was_not_compiled_is_no_pass():
    with torch.compiler.set_stance("force_eager"), pytest.raises(tolbot.CannotCheckError, match="compiled nothing"):
        tolbot.check_model(mlp(), torch.randn(4, 16), compile=TRACED)


def test_autocast_fails_where_it_costs_more_than_the_rounding_of_matmuls():
    fragile = Apply(lambda x: (x + 100) - 100)
    tolbot.check_model(mlp(nn.GELU()), torch.randn(64, 16), autocast=torch.bfloat16)
    with pytest.raises(AssertionError, match="and 3 is allowed"):
        tolbot.check_model(mlp(fragile), torch.randn(64, 16), autocast=torch.bfloat16)


def test_small_values_do_not_fail_by_luck():
    def in_another_order(x, w):
        return (x.flip(0) * w.flip(0)).cumsum(0)[-1] + x[0] * 1.5 - x[0] * 1.5

    failures = 0
    for _ in range(40):
        try:
            tolbot.check_model(torch.dot, (torch.randn(256), torch.randn(256)), candidate=in_another_order)
        except AssertionError:
            failures += 1
    assert failures <= 1


@pytest.mark.parametrize("network", [ResNet, T5])
def test_a_small_fault_in_a_whole_model_fails(network):
    model = network()
    inputs = torch.randn(4, 3, 16, 16) if network is ResNet else (torch.randint(64, (2, 6)),) * 2
    with pytest.raises(AssertionError, match="needs multiplier"):
        tolbot.check_model(model, inputs, compile=lambda copy: lambda *inputs: copy(*inputs) * 1.00001)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"compile": False}, ValueError, "leaves no candidate"),
        ({"candidate": torch.sin, "train": True}, TypeError, "no gradients"),
    ],
)
def test_bad_options_are_explained(options, error, message):
    with pytest.raises(error, match=message):
        tolbot.check_model(mlp(), torch.randn(4, 16), **options)


def test_an_unknown_operator_has_no_fallback():
    with pytest.raises(ValueError, match="is no operator"):
        tolbot.fall_back("aten.gellu")
