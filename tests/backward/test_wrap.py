import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lamella import spmd
from lamella.backward import Clip, Policy, Statistics, find_blocks, wrap
from lamella.errors import UserError
from lamella.kernels.backend import current_backend, use_backend
from tests.backward.models import (
    EAGER_GRAPHS,
    MODELS,
    POLICIES,
    Operators,
    assert_equal,
    chain_of,
    decoder,
    gradients,
    mlp,
    mlp_loss,
    twins,
)


@pytest.mark.parametrize(
    ("name", "stacks"),
    [
        ("decoder", ["blocks"]),
        ("gpt2", ["transformer.h"]),
        ("bert", ["bert.encoder.layer"]),
        ("t5", ["encoder.block", "decoder.block"]),
    ],
)
def test_finds_the_layers_of_a_transformer(name, stacks):
    assert list(find_blocks(MODELS[name][0]())) == [f"{stack}.{index}" for stack in stacks for index in range(2)]


def holding(**children):
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def test_finds_stages_but_not_stems_or_containers():
    stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())
    assert list(find_blocks(holding(stem=stem, one=mlp(1), two=mlp(2)))) == ["one.0", "two.0", "two.1"]
    parts = nn.ModuleDict({"embed": nn.Embedding(3, 4), "h": nn.ModuleList(mlp(2))})
    assert list(find_blocks(holding(parts=parts))) == ["parts.h.0", "parts.h.1"]
    assert list(find_blocks(holding(layers=nn.ModuleList([nn.ModuleList(mlp(1))])))) == ["layers.0.0"]
    assert list(find_blocks(holding(net=stem))) == ["net.0", "net.1"]


def test_blocks_can_be_named_or_given():
    model = decoder()
    for blocks in (["blocks.*.mlp"], [block.mlp for block in model.blocks.values()]):
        with wrap(model, blocks=blocks) as handle:
            assert list(handle.blocks) == ["blocks.0.mlp", "blocks.1.mlp"]
    assert list(wrap(model, blocks=["blocks.*"]).blocks) == ["blocks.0", "blocks.1"]


def test_policies_by_list_and_by_pattern():
    def chosen(policy):
        return [str(policy) for policy in wrap(mlp(), policy).policies.values()]

    assert chosen(["keep", Policy("selective", offload=True), "recompute"]) == [
        "keep",
        "selective+offload",
        "recompute",
    ]
    assert chosen({"[01]": "recompute", "1": "selective"}) == ["recompute", "selective", "keep"]


def test_a_stage_takes_its_part_of_the_whole_models_policies_and_passes():
    stage = decoder(3)
    names = list(find_blocks(stage))
    del stage.blocks["0"], stage.blocks["1"]
    handle = wrap(stage, ["keep", "keep", "selective"], all_blocks=names, passes=[Clip(at="blocks.0")])
    assert handle.policies == {"blocks.2": Policy("selective")}
    del stage.blocks["2"]
    assert wrap(stage, "recompute", all_blocks=names).blocks == {}


def test_the_model_keeps_its_keys_and_signature_and_remove_restores_it():
    model = decoder()
    block = model.blocks["0"]
    keys, attributes, signature = list(model.state_dict()), set(vars(block)), inspect.signature(block.forward)
    handle = wrap(model)
    assert list(model.state_dict()) == keys
    assert inspect.signature(block.forward) == signature
    handle.remove()
    assert set(vars(block)) == attributes


def test_a_forward_that_another_library_patched_is_used_and_put_back():
    model = mlp(1)
    model[0].forward = patched = lambda x: model[0][3](model[0][0](x).cos())
    expected = copy.deepcopy(gradients(model, mlp_loss))
    with wrap(model):
        assert_equal(gradients(model, mlp_loss), expected)
    assert model[0].forward is patched


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("compile", [False, EAGER_GRAPHS])
def test_a_copy_of_a_wrapped_model_uses_its_own_weights(duplicate, compile):
    plain, model = twins(mlp())
    wrap(model, "recompute+offload", passes=[Statistics()], compile=compile)
    mlp_loss(model).backward()
    twin = duplicate(model)
    nn.init.zeros_(model[0][0].weight)
    assert_equal(gradients(twin, mlp_loss), gradients(plain, mlp_loss))


def test_keep_adds_no_operator_and_no_node():
    def trace(model):
        with Operators() as counts:
            output = model(torch.ones(2, 8))
            output.sum().backward()
        return counts, type(output.grad_fn)

    plain, model = twins(mlp())
    wrap(model, "keep")
    assert trace(model) == trace(plain)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_evaluation_stores_nothing(context):
    plain, model = twins(mlp())
    handle = wrap(model, "recompute+offload", passes=[Clip()])
    with context():
        assert_equal(mlp_loss(model), mlp_loss(plain))
    assert handle.store.peak_device_bytes == 0


def test_the_kernel_choice_is_per_block_and_is_replayed():
    seen = []
    model = chain_of(lambda m, x: seen.append(current_backend()) or m.linear(x).sin())
    wrap(model, [Policy("recompute", kernels="auto", device="cpu"), "recompute"])
    with use_backend("reference"):
        loss = mlp_loss(model)
    loss.backward()
    assert seen == ["auto", "reference", "reference", "auto"]


@pytest.mark.parametrize("compile", [False, EAGER_GRAPHS], ids=["eager", "compiled"])
@pytest.mark.parametrize("policy", POLICIES)
def test_the_type_checker_sees_through_wrapped_blocks(policy, compile):
    def block(m, x):
        hidden = F.linear(spmd.invariant_to_replicate(x, "tp"), m.linear.weight).sin()
        return spmd.all_reduce(hidden, "tp", src=spmd.V, dst=spmd.I) if m.sums else hidden

    def run(sums):
        model = chain_of(block)
        wrap(model, policy, passes=[Statistics()], compile=compile)
        x = torch.ones(2, 8)
        with spmd.fake_mesh(tp=2), spmd.typecheck():
            spmd.assert_type(x, {"tp": spmd.I})
            for layer in model:
                layer.sums = sums
                spmd.assert_type(layer.linear.weight, {"tp": spmd.V})
            outputs = model(x)
            outputs.sum().backward()
            return spmd.get_axis_local_type(outputs, "tp"), model[0].linear.weight.grad.shape

    assert run(sums=True) == (spmd.I, (8, 8))
    with pytest.raises(spmd.SpmdTypeError):
        run(sums=False)


def test_the_type_checker_refuses_a_nonlinear_pass_on_a_partial_gradient():
    model, x = nn.Sequential(nn.Tanh()), torch.ones(2, requires_grad=True)
    with spmd.fake_mesh(tp=2), spmd.typecheck():
        spmd.assert_type(x, {"tp": spmd.R})
        with wrap(model, passes=[Statistics()]):
            model(x)
        with wrap(model, passes=[Clip()]), pytest.raises(spmd.SpmdTypeError, match="clip is not linear"):
            model(x)


def test_triton_without_a_gpu_is_refused(monkeypatch):
    monkeypatch.setattr("lamella.kernels.backend._INTERPRETED", False)
    with pytest.raises(UserError, match="Triton"):
        wrap(mlp(), Policy(kernels="triton"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "recompute+disk"}, "Unknown policy"),
        ({"policy": ["keep"]}, "1 policies for 3 blocks"),
        ({"policy": {"layers.*": "keep"}}, "No block is named 'layers.*'. The blocks are: 0, 1, 2"),
        ({"policy": {"2": Policy(device="cuda:99")}}, "asks for cuda:99"),
        ({"policy": {"2": Policy(device="rocm:99")}}, "asks for rocm:99"),
        ({"policy": Policy(device="tpu")}, "Unknown device"),
        ({"passes": [Clip(at="7")]}, "No block is named '7'"),
        ({"passes": ["clip"]}, "instance of Pass"),
        ({"passes": [Clip]}, "instance of Pass"),
        ({"passes": Clip()}, "must be a list"),
        ({"policy": None}, "Unknown policy"),
        ({"blocks": [nn.Linear(1, 1)]}, "not part of the model"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_model_alone(options, message):
    model = mlp()
    with pytest.raises(UserError, match=message):
        wrap(model, **options)
    assert not any("forward" in vars(block) for block in model)


def test_wrapping_twice_or_without_blocks_is_refused():
    model = mlp()
    wrap(model)
    with pytest.raises(UserError, match="wrapped already"):
        wrap(model)
    with pytest.raises(UserError, match="no repeated blocks in Linear"):
        wrap(nn.Linear(2, 2))
    with pytest.raises(UserError, match="not list"):
        wrap(list(mlp()))
    with pytest.raises(UserError, match=r"never called; name its parts: 'blocks\.\*'"):
        wrap(decoder(), blocks=["blocks"])
    assert wrap(nn.Linear(2, 2), "keep").blocks == {}
