import pytest
import torch
from torch import nn

from lamella import UserError
from lamella.optim import ParameterGroup, create_optimizer
from tests.optim.support import parameters, train


def model():
    return nn.ModuleDict({"body": nn.Linear(3, 3), "norm": nn.LayerNorm((2, 3)), "head": nn.Linear(3, 2)})


def settings(optimizer):
    return {name: (g["initial_lr"], g["weight_decay"]) for g in optimizer.param_groups for name in g["param_names"]}


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("adamw", torch.optim.AdamW, {"betas": (0.8, 0.9), "eps": 0.01}),
        ("adam", torch.optim.Adam, {"betas": (0.8, 0.9), "eps": 0.01}),
        ("sgd", torch.optim.SGD, {"momentum": 0.5}),
    ],
)
def test_names_give_torchs_optimizers_with_no_decay_on_vectors(name, kind, options):
    ours, theirs = parameters(), parameters()
    train(create_optimizer(name, zip("abc", ours, strict=True), lr=0.1, weight_decay=0.3, **options), ours, range(3))
    groups = [{"params": theirs[:1], "weight_decay": 0.3}, {"params": theirs[1:], "weight_decay": 0}]
    train(kind(groups, lr=0.1, **options), theirs, range(3))
    torch.testing.assert_close(ours, theirs)


def test_the_first_matching_group_wins():
    groups = [ParameterGroup("head.*", lr=0.5), ParameterGroup("*.bias", weight_decay=0.2)]
    optimizer = create_optimizer("adamw", model().named_parameters(), lr=1.0, weight_decay=0.1, groups=groups)
    assert settings(optimizer) == {
        "body.weight": (1.0, 0.1),
        "body.bias": (1.0, 0.2),
        "norm.weight": (1.0, 0.0),
        "norm.bias": (1.0, 0.2),
        "head.weight": (0.5, 0.1),
        "head.bias": (0.5, 0.0),
    }


def test_frozen_parameters_are_left_out_and_tied_ones_count_once():
    net = model().requires_grad_(False)
    create_optimizer("adamw", net.named_parameters(), lr=1.0).step(grad_scale=torch.tensor(1.0))
    net["head"].weight = net["body"].weight.requires_grad_()
    optimizer = create_optimizer("adamw", net.named_parameters(remove_duplicate=False), lr=1.0)
    assert list(settings(optimizer)) == ["body.weight"]


def test_a_pattern_must_match_somewhere_in_the_model():
    named, groups = dict(model().named_parameters()), [ParameterGroup("heads.*", lr=0.5)]
    with pytest.raises(UserError, match=r"'heads\.\*' matches no parameter.*head\.bias"):
        create_optimizer("sgd", named.items(), lr=1.0, groups=groups)
    stage = create_optimizer("sgd", named.items(), lr=1.0, groups=groups, model_names=[*named, "heads.0.weight"])
    assert set(settings(stage).values()) == {(1.0, 0.0)}


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(UserError, match="'lion'; choose one of adamw, adam, sgd, muon"):
        create_optimizer("lion", model().named_parameters(), lr=1.0)


def test_parameters_without_names_or_with_the_same_name_are_refused():
    for unnamed in (model().parameters(), model(), nn.Linear(2, 2)):
        with pytest.raises(UserError, match="named_parameters"):
            create_optimizer("adamw", unnamed, lr=1.0)
    with pytest.raises(UserError, match=r"Two parameters are named 'body\.weight'"):
        create_optimizer("adamw", [*model().named_parameters(), *model().named_parameters()], lr=1.0)
