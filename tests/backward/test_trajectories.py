"""Without lossy passes, every policy and scheduler follows plain backward."""

import copy
import random
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lamella.backward import (
    BoundaryStore,
    Microbatched,
    Policy,
    Prefetching,
    Runtime,
    Scheduler,
    Statistics,
    find_blocks,
    wrap,
)
from tests.backward.models import (
    MODELS,
    POLICIES,
    Residual,
    batch,
    bert,
    cnn,
    decoder,
    gpt2,
    gradients,
    mlp,
    t5,
    tokens,
    twins,
)

STEPS = 20


def assert_follows(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def train(model, backward):
    """Each step's loss and raw gradients, and the final state. `backward(step)` leaves gradients and gives the loss."""
    torch.manual_seed(1)
    optimizer, history = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True), []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = backward(step).detach()
        history.append(torch.cat([loss[None], *(p.grad.flatten() for p in model.parameters() if p.grad is not None)]))
        optimizer.step()
    return torch.stack(history), model.state_dict()


def plainly(loss):
    loss.backward()
    return loss


@cache
def reference(name):
    build, loss_fn = MODELS[name]
    torch.manual_seed(0)
    fresh, model = twins(build().train())
    return fresh, train(model, lambda step: plainly(loss_fn(model, step)))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", MODELS)
def test_wrap_follows_plain_backward(name, policy):
    fresh, expected = reference(name)
    model = copy.deepcopy(fresh)
    handle = wrap(model, policy)
    assert_follows(train(model, lambda step: plainly(MODELS[name][1](model, step))), expected)
    assert (handle.store.peak_host_bytes > 0) == policy.endswith("offload")
    assert (handle.store.peak_device_bytes > 0) == (policy != "keep")
    assert handle.store.host_bytes == handle.store.device_bytes == 0


class Piece(nn.Module):
    """One step of a model's own forward pass, as a block that takes and returns a pytree."""

    def __init__(self, module, call):
        super().__init__()
        self.module, self.call = module, call

    def forward(self, value):
        return self.call(self.module, value)


def decoder_chain(model):
    def embed(m, ids):
        return m.embed(ids), *m.rope(torch.arange(ids.shape[1]).expand_as(ids))

    layers = [Piece(block, lambda m, v: (m(*v), *v[1:])) for block in model.blocks.values()]
    return [Piece(model, embed), *layers, Piece(model, lambda m, v: m.head(m.norm(v[0])))]


def token_batch(step):
    return tokens(step, rows=5), tokens(step + STEPS, rows=5)


def token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def whole(**inputs):
    return lambda model: [Piece(model, lambda m, ids: m(ids, **dict.fromkeys(inputs, ids)).logits)]


# name: the model, its blocks, a batch, the loss. A transformers model is no plain chain, so here it is one block.
CHAINS = {
    "mlp": (mlp, list, lambda step: batch(step, 7, 8), F.cross_entropy),
    "cnn": (cnn, list, lambda step: batch(step, 7, 2, 4, 4), F.cross_entropy),
    "decoder": (decoder, decoder_chain, token_batch, token_loss),
    "gpt2": (partial(gpt2, 1), whole(), token_batch, token_loss),
    "bert": (partial(bert, 1), whole(), token_batch, token_loss),
    "t5": (partial(t5, 1), whole(decoder_input_ids=True), token_batch, token_loss),
}


class ByHand(Scheduler):
    """A user's own: cut the graph at each boundary, and take each vector-Jacobian product in turn."""

    def run(self, step):
        value, cuts = step.inputs, []
        for block in step.blocks.values():
            made = block(value)
            first, *rest = made if isinstance(made, tuple) else [made]
            cuts.append((first, first.detach().requires_grad_()))
            value = (cuts[-1][1], *rest) if rest else cuts[-1][1]
        loss = step.loss(value, step.targets)
        step.backward(loss)
        for output, cut in reversed(cuts):
            output.backward(cut.grad)
        return loss


SCHEDULERS = {
    "sequential": Scheduler(),
    "prefetching": Prefetching(2),
    "own": ByHand(),
    "microbatched": Microbatched(2),
}


@cache
def chain_reference(name, parts):
    """Dropout and BatchNorm see each microbatch alone, so the plain run takes the same microbatches."""
    build, blocks_of, data, loss_fn = CHAINS[name]
    torch.manual_seed(0)
    fresh, model = twins(build().train())
    chain = nn.Sequential(*blocks_of(model))

    def backward(step):
        x, y = data(step)
        cuts = [slice(None)] if parts == 1 else [slice(len(x) // 2), slice(len(x) // 2, None)]
        return sum(plainly(loss_fn(chain(x[cut]), y[cut]) * (len(x[cut]) / len(x))) for cut in cuts)

    return fresh, train(model, backward)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("name", CHAINS)
def test_runtime_follows_plain_backward(name, scheduler):
    _, blocks_of, data, loss_fn = CHAINS[name]
    fresh, expected = chain_reference(name, 2 if scheduler == "microbatched" else 1)
    for policy in POLICIES if name == "mlp" else ["recompute+offload"]:
        model = copy.deepcopy(fresh)
        runtime = Runtime(blocks_of(model), policy=policy, scheduler=SCHEDULERS[scheduler])

        def backward(step, runtime=runtime):
            x, y = data(step)
            return runtime.compute_gradients(x, loss_fn, y)[0]

        assert_follows(train(model, backward), expected)


class Mix(nn.Module):
    """Attention among the rows, with dropout inside the fused operator."""

    def forward(self, x):
        return F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.2)[0, 0] * 1


LAYERS = [
    lambda: nn.Linear(6, 6),
    lambda: nn.Linear(6, 6, bias=False).requires_grad_(False),
    lambda: nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True), nn.Linear(6, 6)),
    lambda: nn.Sequential(nn.Hardtanh(inplace=True), nn.Linear(6, 6)),
    lambda: nn.Dropout(0.3),
    lambda: nn.BatchNorm1d(6),
    lambda: nn.LayerNorm(6),
    lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)),
    nn.GELU,
    nn.Identity,
    Mix,
]


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_follow_plain_backward(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)

    def block():
        return choose.choice([nn.Sequential, Residual])(*(choose.choice(LAYERS)() for _ in range(choose.randint(1, 3))))

    blocks = [block() for _ in range(choose.randint(1, 4))]
    plain, model = twins(nn.Sequential(*blocks, *choose.sample(blocks, choose.randint(0, 1)), nn.Linear(6, 3)))
    options = {"passes": choose.choice([[], [Statistics()]]), "store": BoundaryStore(prefetch=choose.randint(0, 3))}
    forward = choose.choice([model, None])
    if forward is model:
        wrap(model, [choose.choice(POLICIES) for _ in find_blocks(model)], **options)
    else:
        forward = Runtime(model, policy=[Policy.parse(choose.choice(POLICIES)) for _ in model], **options).forward

    def backward_of(forward):
        return lambda step: plainly(F.cross_entropy(forward(batch(step, 5, 6)[0]), batch(step, 5, 6)[1]))

    assert_follows(train(model, backward_of(forward)), train(plain, backward_of(plain)))


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_the_key_value_cache_is_filled_once(name):
    plain, model = twins(MODELS[name][0]())
    wrap(model, "recompute", passes=[Statistics()])
    caches = []

    def loss_fn(model):
        outputs = model(input_ids=tokens(0), labels=tokens(0), use_cache=True)
        caches.append(outputs.past_key_values)
        return outputs.loss

    assert_follows(gradients(model, loss_fn), gradients(plain, loss_fn))
    assert [cache.get_seq_length() for cache in caches] == [6, 6]
