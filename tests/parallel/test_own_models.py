"""Models and plans as users write them: branches, ties, odd parameters, adapters, compiled and recomputed blocks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from lamella import UserError, backward
from lamella.models import Decoder, DecoderConfig
from lamella.parallel import (
    Layout,
    Mesh,
    Microbatch,
    ParallelModel,
    Plan,
    attention_over_heads,
    boundary,
    columnwise,
    replicas,
    replicated,
    rowwise,
)
from lamella.spmd import I, S
from tests.support.layouts import (
    ROWS,
    SHAPE,
    Case,
    assert_matches,
    decoder,
    longer_tokens,
    randomised,
    run_cases,
    whole,
)
from tests.support.ranks import run_ranks


class Mixer(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixer = Mixer()
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
        x = x + self.mixer(heads, heads, heads).transpose(1, 2).flatten(2)
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Odd(Net):
    """All that FSDP cannot take as it is."""

    def __init__(self):
        super().__init__()
        self.layers[2].up.weight = self.layers[0].up.weight
        self.layers.append(self.layers[1])
        self.layers[0].never = nn.Linear(8, 8)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.wide = nn.Parameter(torch.ones(8, dtype=torch.float64))
        self.single = nn.Parameter(torch.ones(1))
        self.rare, self.never = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, rare):
        x = super().forward(x) * self.scale * self.wide.float() + self.single
        return x + self.rare(x) * rare[:, None, None] if rare.any() else x


class Adapted(nn.Linear):
    """A low-rank adapter over a frozen layer."""

    def __init__(self, base):
        super().__init__(base.in_features, base.out_features, bias=base.bias is not None)
        self.requires_grad_(False)
        self.lora_a = nn.Parameter(torch.empty(3, base.in_features))
        self.lora_b = nn.Parameter(torch.empty(base.out_features, 3))

    def forward(self, x):
        return super().forward(x) + F.linear(F.linear(x, self.lora_a), self.lora_b)


def adapted_decoder():
    model = decoder(out_bias=True, mlp_bias=True).requires_grad_(False)
    for module in list(model.blocks.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, nn.Linear):
                setattr(module, name, Adapted(child))
    return randomised(model)


def net():
    return randomised(Net())


def odd():
    return randomised(Odd())


def overwriting():
    """On rows of vectors, a linear layer returns a view."""
    return randomised(nn.Sequential(*(layer for _ in range(2) for layer in (nn.Linear(8, 8), nn.ReLU(inplace=True)))))


class Gaussian(nn.Module):
    """Returns an object that FSDP cannot see into."""

    def __init__(self):
        super().__init__()
        self.mean = nn.Linear(8, 8)

    def forward(self, x):
        return torch.distributions.Normal(self.mean(x), 1.0)


def gaussian():
    return randomised(Gaussian())


def likelihood(batch):
    return (batch["x"],), {}, lambda normal: -normal.log_prob(batch["x"]).sum()


def net_plan(model):
    return Plan(
        blocks="layers",
        tp={"layers.*.up": columnwise(), "layers.*.down": rowwise()},
        cp={
            "": boundary({"x": (I, S(1))}, output=(S(1), I)),
            "layers": replicated(),
            "layers.*.mixer": attention_over_heads(sequence_dim=2, heads_dim=1),
        },
    )


def no_plan(model):
    return Plan()


def vectors(step):
    """One row alone takes the rare branch, so only one rank does, and in step 1 none."""
    x = torch.randn(ROWS, 6, 8, generator=torch.Generator().manual_seed(step))
    return {"x": x, "rare": (torch.arange(ROWS) == step) & (step != 1)}


def squares(batch):
    return (batch["x"],), {}, lambda y: y.square().sum()


def branching(batch):
    return (batch["x"], batch["rare"]), {}, lambda y: y.square().sum()


def compiled(stage, policy):
    """Without `fullgraph`, a block that cannot be traced whole would quietly run in pieces."""
    backward.wrap(stage, policy, compile={"backend": "aot_eager", "fullgraph": True})


own = partial(Case, model=net, plan=net_plan, batch=vectors, call=squares, steps=2)
biased = partial(decoder, out_bias=True, layers=2)
adapted = partial(Case, model=adapted_decoder, batch=longer_tokens)
CASES = [
    own("tp=2", "own", typed=True),
    own("cp=2", "own", typed=True),
    own("fsdp=2,cp=2", "own", typed=True),
    own("tp=2,cp=2", "own", typed=True),
    *(
        own(layout, "odd", model=odd, plan=no_plan, call=branching, steps=4)
        for layout in ("dp=2", "fsdp=2", "dp=2,fsdp=2")
    ),
    own("fsdp=2", "overwriting", model=overwriting, plan=no_plan),
    own("fsdp=2", "opaque", model=gaussian, plan=no_plan, call=likelihood),
    adapted("fsdp=2,tp=2", "adapted", steps=2, typed=True),
    Case("fsdp=2,tp=2", "recomputed", model=biased, prepare=partial(backward.wrap, policy="recompute"), steps=2),
    Case("dp=2,cp=2", "selective", prepare=partial(backward.wrap, policy="selective"), steps=2),
    adapted("tp=2", "compiled", prepare=partial(compiled, policy="recompute"), steps=2),
    Case("cp=2", "compiled", prepare=partial(compiled, policy="keep"), steps=2),
]


@pytest.fixture(scope="module")
def outcomes():
    return run_cases(CASES)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradients_and_training_match_one_process(outcomes, case):
    assert_matches(case, outcomes)


def _parallel(model, layout, **options):
    return ParallelModel(model, Plan(), Mesh.start(Layout.parse(layout), "cpu"), **options)


def _norm_of_shards():
    model = _parallel(nn.Linear(1, 2, bias=False), "fsdp=2")
    share = torch.tensor([[3.0, 0.0], [0.0, 4.0]])[dist.get_rank()]
    model.run([Microbatch((torch.ones(1),), {}, lambda y: y @ share)], train=True)
    ((_, weight),) = model.named_parameters()
    return weight.grad.to_local().norm().item(), model.grad_norm().item()


def _norms_by_block():
    model = _parallel(net(), "fsdp=2")
    model.run([Microbatch(*squares(vectors(dist.get_rank())))], train=True)
    return model.block_names, model.grad_norms()


def _sums_started_before_the_first_layer_is_done():
    replicas.BUCKET_BYTES, all_reduce, log = 1, dist.all_reduce, []
    source = net()
    model = _parallel(source, "dp=2")
    source.layers[0].up.weight.register_hook(lambda _: log.append("first layer"))

    def logged(tensor, *args, **options):
        log.extend(["sum"] * options.get("async_op", False))
        return all_reduce(tensor, *args, **options)

    dist.all_reduce = logged
    try:
        for _ in range(2):
            log.clear()
            model.run([Microbatch(*squares(vectors(0)))] * 2, train=True)
    finally:
        dist.all_reduce = all_reduce
    return log


def _gradient_with_two_backward_calls():
    """Only one rank's gradient grows after it has been sent."""
    model = _parallel(nn.Linear(1, 1, bias=False), "dp=2")

    def finish(y):
        if dist.get_rank() == 1:
            (10 * y.sum()).backward(retain_graph=True)
        return y.sum()

    for _ in range(2):
        model.run([Microbatch((torch.ones(1),), {}, finish)], train=True)
    return next(model.named_parameters())[1].grad.item()


def _bf16_gradient(layout):
    model = _parallel(nn.Linear(2, 2, bias=False, dtype=torch.bfloat16), layout, accumulate=True)
    inputs = [torch.full((2,), value, dtype=torch.bfloat16) for value in [256.0, 1.0, 1.0, 1.0]]
    model.run([Microbatch((x,), {}, torch.sum) for x in inputs], train=True)
    return whole(next(model.named_parameters())[1].grad)


def test_later_microbatches_are_added_to_the_fp32_sum_without_an_fp32_copy():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gradient = _bf16_gradient("")
    assert gradient.dtype == torch.float32 and gradient.eq(259).all()
    # A CPU's add makes a copy within itself, which a GPU's does not.
    copies = [each.cpu_parent for each in profile.events() if each.name == "aten::to" and each.cpu_children]
    assert sum(caller.name != "aten::add_" for caller in copies if caller) == 1


def _weights_from_different_seeds():
    torch.manual_seed(dist.get_rank())
    return whole(next(_parallel(nn.Linear(4, 4), "dp=2").named_parameters())[1])


def _allocated_from_meta():
    with torch.device("meta"):
        source = Decoder(DecoderConfig(**SHAPE, vocab_size=37, tied=True))
    model = ParallelModel(source, Plan(), Mesh.start(Layout(fsdp=2), "cpu"))
    shards = {name: parameter.to_local() for name, parameter in model.named_parameters()}
    devices = {shard.device.type for shard in shards.values()}
    return len(shards["embed.weight"]), "head.weight" in shards, source.head.weight is source.embed.weight, devices


def _unfrozen_too_late():
    source = nn.Linear(1, 1)
    source.bias.requires_grad_(False)
    model = _parallel(source, "dp=2")
    source.bias.requires_grad_(True)
    with pytest.raises(UserError) as error:
        model.run([Microbatch((torch.ones(1),), {}, torch.sum)], train=True)
    return str(error.value)


def _weights_on_a_second_mesh():
    for _ in range(2):
        with Mesh.start(Layout(fsdp=2), "cpu") as mesh:
            weights = {name: whole(p * 1) for name, p in ParallelModel(net(), Plan(), mesh).named_parameters()}
    return weights


class Keeping(nn.Linear):
    def forward(self, x):
        self.kept = super().forward(x)
        return x + 1


def _refusals_of_fsdp():
    overwrites = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(2, 2)))
    lends, keeps = nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.Linear(2, 2), Keeping(2, 2))
    messages = []
    for source, finish in [
        (overwrites, torch.sum),
        (lends, lambda y: (y @ lends[0].weight).sum()),
        (keeps, lambda y: keeps[1].kept.sum()),
    ]:
        with pytest.raises(UserError) as error:
            _parallel(source, "fsdp=2").run([Microbatch((torch.ones(3, 2),), {}, finish)], train=True)
        messages.append(str(error.value))
    return messages


def _observe():
    return {
        "refusals": _refusals_of_fsdp(),
        "second mesh": _weights_on_a_second_mesh(),
        "norm": _norm_of_shards(),
        "norms": _norms_by_block(),
        "twice": _gradient_with_two_backward_calls(),
        "bf16": [_bf16_gradient(layout) for layout in ("dp=2", "fsdp=2")],
        "seeds": _weights_from_different_seeds(),
        "meta": _allocated_from_meta(),
        "unfrozen": _unfrozen_too_late(),
        "overlap": _sums_started_before_the_first_layer_is_done(),
    }


@pytest.fixture(scope="module")
def observed():
    first, second = run_ranks(2, _observe)
    return {name: (first[name], second[name]) for name in first}


def test_shard_norms_of_3_and_4_give_5_on_every_rank(observed):
    assert observed["norm"] == ((3, 5), (4, 5))


def test_norms_by_block(observed):
    model = net()
    for step in range(2):
        model(vectors(step)["x"]).square().sum().backward()
    expected = [nn.utils.get_total_norm([p.grad for p in layer.parameters()]) for layer in model.layers]
    for names, norms in observed["norms"]:
        assert names == ["layers.0", "layers.1", "layers.2"]
        torch.testing.assert_close(norms, torch.stack([*expected, torch.tensor(0.0)]), rtol=1e-5, atol=0)


def test_sums_overlap_the_last_backward_pass_and_no_earlier_one(observed):
    for log in observed["overlap"]:
        assert log.count("sum") == 12
        assert log[0] == "first layer"
        assert log[1:9] == ["sum"] * 8
        assert "first layer" in log[9:]


def test_a_gradient_that_grows_after_its_bucket_left_is_still_summed(observed):
    assert observed["twice"] == (12, 12)


def test_bf16_microbatches_are_summed_in_fp32(observed):
    """In bf16, 256 + 1 is 256."""
    for gradient in [*observed["bf16"][0], *observed["bf16"][1]]:
        assert torch.equal(gradient, torch.full((2, 2), 2 * 259.0))


def test_replicas_start_from_the_main_ranks_weights(observed):
    assert torch.equal(*observed["seeds"])


def test_a_meta_model_is_allocated_with_its_ties(observed):
    assert observed["meta"] == ((19, False, True, {"cpu"}), (18, False, True, {"cpu"}))


def test_unfreezing_after_sharding_is_refused(observed):
    assert "requires_grad of bias changed" in observed["unfrozen"][0]


def test_what_fsdp_cannot_follow_is_explained(observed):
    for overwrites, lends, keeps in observed["refusals"]:
        assert "may not overwrite its input" in overwrites
        assert "only inside its forward" in lends
        assert "must return all that the loss depends on" in keeps


def test_a_second_run_in_one_process_does_not_use_the_first_ones_groups(observed):
    torch.testing.assert_close(observed["second mesh"][1], dict(net().state_dict()), rtol=0, atol=0)
