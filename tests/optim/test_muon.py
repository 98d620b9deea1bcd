import pytest
import torch
from torch import nn

from lamella import UserError
from lamella.optim import ParameterGroup, StochasticMuon, create_optimizer
from lamella.optim.muon import orthogonalize
from tests.optim.support import parameters, set_grads, train


@pytest.mark.parametrize("shape", [(12, 20), (20, 12), (3, 8, 5)])
def test_newton_schulz_is_its_polynomial_on_the_singular_values(shape):
    matrices = torch.randn(shape, dtype=torch.float64)
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalize(matrices), left @ values.diag_embed() @ right)
    assert not orthogonalize(torch.zeros(shape)).any()


@pytest.mark.parametrize("nesterov", [True, False])
def test_follows_torch(nesterov, device):
    start, ours, theirs = (parameters(device, shapes=[(16, 48), (40, 12)]) for _ in range(3))
    options = {"lr": 0.02, "weight_decay": 0.5, "momentum": 0.8, "nesterov": nesterov}
    optimizer = StochasticMuon(ours, **options)
    reference = torch.optim.Muon(theirs, adjust_lr_fn="match_rms_adamw", **options)
    for step in range(4):
        train(optimizer, ours, [step], grad_scale=torch.tensor(2.0**-step, device=device))
        set_grads(theirs, step, factor=2.0**-step)
        reference.step()
    for before, mine, other in zip(start, ours, theirs, strict=True):
        torch.testing.assert_close(optimizer.state[mine]["momentum_buffer"], reference.state[other]["momentum_buffer"])
        # torch iterates in bfloat16, which has 8 bits.
        assert (mine - other).norm() < 0.02 * (other - before).norm()


def test_stacked_experts_step_like_separate_matrices():
    (stack,) = parameters(shapes=[(3, 8, 12)])
    singles = [nn.Parameter(matrix.clone()) for matrix in stack.detach()]
    together, apart = StochasticMuon([("mlp.experts.down", stack)], lr=0.1), StochasticMuon(singles, lr=0.1)
    for step in range(3):
        set_grads([stack], step)
        stack.grad[1] = 0  # an expert without tokens
        for single, grad in zip(singles, stack.grad, strict=True):
            single.grad = grad
        together.step()
        apart.step()
    torch.testing.assert_close(stack, torch.stack(singles))


def test_all_but_hidden_matrices_take_adamw():
    hidden = {
        "blocks.0.attention.qkv.weight": (4, 4),
        "blocks.0.mlp.experts.gate_up": (2, 4, 4),
        "layers.0.mlp.shared_expert.up_proj.weight": (4, 4),
        "layers.0.multihead_attn.in_proj_weight": (4, 4),
        "embedder.mix.weight": (4, 4),
        "forced.head.weight": (4, 4),
    }
    tables = ["embed", "model.embed_tokens", "wte", "pos_emb", "word_embeddings", "shared", "head", "lm_head", "mine"]
    others = {f"{name}.weight": (4, 4) for name in tables}
    others |= {"norm.weight": (4,), "experts.bias": (2, 4), "conv1d.weight": (4, 4, 3), "conv.weight": (4, 4, 3, 3)}
    named = dict(zip(hidden | others, parameters(shapes=(hidden | others).values()), strict=True))
    twins = {name: nn.Parameter(param.detach().clone()) for name, param in named.items()}
    groups = [ParameterGroup("mine.*", orthogonalize=False), ParameterGroup("forced.*", orthogonalize=True)]
    train(create_optimizer("muon", named.items(), lr=0.1, groups=groups), named.values(), range(2))
    train(torch.optim.AdamW(twins.values(), lr=0.1, weight_decay=0), twins.values(), range(2))
    assert {name for name in named if named[name].allclose(twins[name], atol=1e-6)} == set(others)


def test_offload_is_refused():
    with pytest.raises(UserError, match="Muon cannot offload"):
        create_optimizer("muon", [("w", parameters()[0])], lr=0.1, offload=True)
