import copy

import pytest
import torch
from torch import nn

from lamella import kernels
from lamella.errors import UserError
from lamella.loop.borrowing import borrowed_model
from lamella.models import ExpertsConfig, GatedMLP, MixtureOfExperts
from lamella.models.formats import use_format
from lamella.models.parts.base import Row
from lamella.models.parts.experts import Experts
from tests.kernels.compare import TRITON_DEVICE, relative_error


def test_fp8_changes_the_products_a_little_and_the_state_not_at_all():
    exact = nn.Sequential(GatedMLP(32, 48), nn.Linear(32, 5))
    model = copy.deepcopy(exact)
    use_format(model, "fp8")
    assert type(model[1]) is nn.Linear
    torch.testing.assert_close(model.state_dict(), exact.state_dict(), rtol=0, atol=0)
    x = torch.randn(64, 32)
    for each in (model, exact):
        each(x).square().sum().backward()
    for ours, theirs in zip(model[0].parameters(), exact[0].parameters(), strict=True):
        assert 0.01 < relative_error(ours.grad, theirs.grad) < 0.15


@pytest.mark.parametrize("trains", [False, True])
def test_the_fused_mlp_is_the_one_with_a_layer_wrapped(trains):
    mlp, x = GatedMLP(32, 48).to(TRITON_DEVICE), torch.randn(2, 5, 32, device=TRITON_DEVICE)
    use_format(mlp, "fp8")
    with kernels.use_backend("triton"), torch.set_grad_enabled(trains):
        fused = mlp(x)
        mlp.down = nn.Sequential(mlp.down)
        assert relative_error(fused, mlp(x)) < 0.002


def test_experts_of_any_width_run_in_fp8_until_the_job_returns_the_model():
    model = nn.ModuleList(
        [MixtureOfExperts(16, ExpertsConfig(layers=frozenset({0}), count=4, top_k=2, width=10)), GatedMLP(16, 16)]
    )
    x = torch.randn(1, 50, 16)
    exact = model[0](x)
    with borrowed_model(model):
        use_format(model, "fp8")
        rounded = model[0](x)
        assert 0.01 < relative_error(rounded, exact) < 0.1
        assert relative_error(model[0](x[:, :7]), rounded[:, :7]) < 1e-3
    assert torch.equal(model[0](x), exact)


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "width"), [(2048, 768), (1024, 1440)])
def test_fp8_experts_need_no_more_memory_than_they_report(hidden, width):
    experts, row = Experts(16, hidden, width, 4).to("cuda", torch.bfloat16), Row(2048, 2, True)
    use_format(nn.ModuleList([experts, GatedMLP(16, 16)]), "fp8")
    x = torch.randn(row.tokens, hidden, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weights, choices = torch.rand(row.tokens, 16, device="cuda").topk(4)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    experts(x, choices, weights).backward(x.detach())
    # The block counts the output and the input's gradient.
    others = 2 * x.nbytes + sum(weight.nbytes for weight in experts.parameters())
    own = experts.footprint(row)
    reported = own.kept["keep"] + own.fixed["keep"] + own.working + own.scratch
    assert 0.7 < (torch.cuda.max_memory_allocated() - before - others) / reported < 1.03


def test_a_model_that_cannot_use_fp8_is_refused_unchanged():
    with pytest.raises(UserError, match="has none"):
        use_format(nn.Linear(16, 16), "fp8")
    model = nn.Sequential(GatedMLP(32, 48), GatedMLP(32, 40))
    with pytest.raises(UserError, match="multiples of 16"):
        use_format(model, "fp8")
    model[1] = GatedMLP(32, 48)
    model[1].down = nn.Sequential(model[1].down)
    with pytest.raises(UserError, match=r"1\.down"):
        use_format(model, "fp8")
    assert type(model[0].down) is nn.Linear


@pytest.mark.parametrize("change", [None, "hook", "forward"])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_mlp_is_fused_only_if_nothing_is_attached_to_its_layers(change, compiled):
    mlp, x = GatedMLP(8, 8), torch.randn(3, 8)
    expected = mlp.down(kernels.swiglu(mlp.gate_up(x))) * (2 if change else 1)
    if change == "hook":
        mlp.down.register_forward_hook(lambda module, inputs, output: 2 * output)
    elif change == "forward":
        mlp.down.forward = lambda x: 2 * x @ mlp.down.weight.T
    torch.compiler.reset()
    torch.testing.assert_close((torch.compile(mlp, fullgraph=True, backend="eager") if compiled else mlp)(x), expected)
