import copy
import io
import math
from functools import partial

import pytest
import torch
from torch import nn

from lamella import UserError
from lamella.optim import StochasticAdamW, StochasticMuon, StochasticSGD, scaled_step
from tests.optim.support import assert_same, no_synchronisation, parameters, set_grads, snapshot, train

BF16 = torch.bfloat16
PAIRS = {
    "adamw": (StochasticAdamW, torch.optim.AdamW, {"weight_decay": 0.1}),
    "no-betas": (StochasticAdamW, torch.optim.AdamW, {"betas": (0.0, 0.0), "eps": 0.1}),
    "adam": (partial(StochasticAdamW, decoupled_weight_decay=False), torch.optim.Adam, {"weight_decay": 0.1}),
    "sgd": (StochasticSGD, torch.optim.SGD, {"weight_decay": 0.1}),
    "momentum": (StochasticSGD, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    "nesterov": (StochasticSGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
}
each_optimizer = pytest.mark.parametrize(
    "make", [StochasticAdamW, partial(StochasticSGD, momentum=0.9), StochasticMuon], ids=["adamw", "sgd", "muon"]
)


@pytest.mark.parametrize("case", PAIRS)
def test_float32_follows_torch_with_groups_a_scheduler_and_missing_gradients(case, device):
    *kinds, options = PAIRS[case]
    results = []
    for kind in kinds:
        params = parameters(device, shapes=[(2100,), (3, 11), ()])
        optimizer = kind([{"params": params[:2]}, {"params": params[2:], "lr": 0.1}], lr=0.01, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        for step in range(4):
            set_grads(params, step)
            if step in (0, 2):
                params[1].grad = None
            scaled_step(optimizer, torch.tensor(0.25 + step, device=device))
            scheduler.step()
        results.append([{k: v for k, v in state.items() if k != "step"} for state in snapshot(optimizer, params)])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-12)])
def test_a_long_run_with_a_closure_follows_torch(dtype, tolerance):
    results = []
    for kind in (StochasticAdamW, torch.optim.AdamW):
        params = parameters(dtype=dtype)
        optimizer = kind(params)

        def closure(optimizer=optimizer, params=params):
            optimizer.zero_grad()
            loss = sum((param - 5).square().mean() for param in params)
            loss.backward()
            return loss.detach()

        results.append(([optimizer.step(closure) for _ in range(100)], params))
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("options", "mean", "spread"),
    [({}, 2, 0.085), ({"rounding": "nearest"}, 1, 0), ({"master_weights": True}, 2, 0)],
)
def test_updates_too_small_for_bfloat16(options, mean, spread):
    param = nn.Parameter(torch.ones(1000, dtype=BF16))
    param.grad = -torch.ones_like(param)
    optimizer = StochasticAdamW([param], lr=2**-10, weight_decay=0, **options)
    for _ in range(1024):
        optimizer.step()
    assert param.float().mean().item() == pytest.approx(mean, abs=0.015)
    assert param.float().std().item() == pytest.approx(spread, abs=0.025)


@pytest.mark.parametrize(("rounding", "expected"), [("stochastic", 0.999**200), ("nearest", 1)])
def test_a_bfloat16_second_moment_decays_only_with_stochastic_rounding(rounding, expected):
    param = nn.Parameter(torch.ones(2000, dtype=BF16))
    param.grad = torch.zeros_like(param)
    optimizer = StochasticAdamW([param], state_dtype=BF16, rounding=rounding)
    optimizer.allocate_state()
    square = optimizer.state[param]["exp_avg_sq"].fill_(1)
    for _ in range(200):
        optimizer.step()
    assert square.float().mean().item() == pytest.approx(expected, abs=0.003)


@each_optimizer
def test_bfloat16_is_float32_on_average(make):
    low = parameters(dtype=BF16, shapes=[(100, 100)])
    high = [nn.Parameter(low[0].detach().float())]
    before = high[0].detach().clone()
    train(make(low, lr=1e-3, state_dtype=BF16), low, range(10))
    train(make(high, lr=1e-3), high, range(10))
    wanted, got = high[0] - before, low[0] - before
    assert ((got * wanted).sum() / wanted.square().sum()).item() == pytest.approx(1, abs=0.1)


def test_master_weights_take_float32_gradients_and_follow_float32(device):
    low = parameters(device, BF16)
    high = [nn.Parameter(param.detach().float()) for param in low]
    for param in low:
        param.grad_dtype = torch.float32
    optimizer = StochasticAdamW(low, master_weights=True)
    train(optimizer, low, range(2))
    train(torch.optim.AdamW(high), high, range(2))
    masters = [optimizer.state[param]["master"] for param in low]
    torch.testing.assert_close(masters, high)
    assert_same(low, [master.bfloat16() for master in masters])


@each_optimizer
def test_a_scale_that_is_not_finite_skips_the_step(make, device):
    results = []
    for scales in ([1.0, 0.5], [math.nan, 1.0, math.inf, 0.5]):
        params = parameters(device, BF16, shapes=[(12, 16), (3,)])
        optimizer = make(params, state_dtype=BF16)
        for scale in scales:
            set_grads(params, 0, factor=1 if math.isfinite(scale) else math.nan)
            scaled_step(optimizer, torch.tensor(scale, device=device))
        results.append((snapshot(optimizer, params), [param.grad for param in params]))
    assert_same(*results)
    assert results[0][0][0]["step"] == 2


def test_torch_optimizers_skip_too():
    params = parameters()
    set_grads(params, 0)
    optimizer = torch.optim.AdamW(params)
    scaled_step(optimizer, torch.tensor(math.nan))
    assert_same(params, parameters())
    assert not optimizer.state


def test_a_nan_gradient_is_not_hidden(device):
    params = parameters(device, BF16)
    set_grads(params, 0, factor=math.nan)
    StochasticAdamW(params, state_dtype=BF16).step()
    assert all(param.isnan().all() for param in params)


def test_noise_goes_by_seed_and_name_and_not_by_position():
    def result(names, seed=0):
        named = {name: parameters(dtype=BF16)[0] for name in names}
        for param in named.values():
            set_grads([param], 0)
        StochasticAdamW(named.items(), seed=seed).step()
        return named

    both = result("ab")
    assert_same(result("b")["b"], both["b"])
    assert not both["a"].equal(both["b"])
    assert not result("b", seed=1)["b"].equal(both["b"])


def through_a_file(source, target):
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))


def by_assignment(source, target):
    for old, new in zip(source.param_groups[0]["params"], target.param_groups[0]["params"], strict=True):
        target.state[new] = {key: value.cpu().clone() for key, value in source.state[old].items()}


def in_place(source, target):
    target.allocate_state()
    for old, new in zip(source.state.values(), target.state.values(), strict=True):
        for key, value in old.items():
            new[key].copy_(value)


@each_optimizer
@pytest.mark.parametrize("load", [through_a_file, by_assignment, in_place])
@pytest.mark.parametrize("options", [{}, {"state_dtype": BF16, "master_weights": True}], ids=["plain", "master"])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_resumed_run_equals_an_unbroken_one(make, load, options, where):
    unbroken, resumed = parameters(where, BF16), parameters(where, BF16)
    first, second = make(unbroken, **options), make(resumed, **options)
    train(first, unbroken, range(2))
    train(second, resumed, [9])  # so that it has tables, which must not outlive the loading
    for old, new in zip(unbroken, resumed, strict=True):
        new.detach().copy_(old.detach())
    load(first, second)
    assert_same(snapshot(second, resumed), snapshot(first, unbroken))
    train(first, unbroken, range(2, 4))
    train(second, resumed, range(2, 4))
    assert_same(snapshot(second, resumed), snapshot(first, unbroken))


def test_takes_over_from_torch_and_survives_a_deep_copy():
    theirs, ours = parameters(), parameters()
    reference = torch.optim.AdamW(theirs, lr=0.1)
    train(reference, theirs, range(2))
    optimizer = StochasticAdamW(ours)
    optimizer.load_state_dict(reference.state_dict())
    for old, new in zip(theirs, ours, strict=True):
        new.data = old.detach().clone()
    ours, optimizer = copy.deepcopy((ours, optimizer))
    train(reference, theirs, range(2, 4))
    train(optimizer, ours, range(2, 4))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("saver", "loader", "message"),
    [
        (partial(torch.optim.SGD, momentum=0.9), StochasticAdamW, "has .'momentum_buffer'., but StochasticAdamW"),
        (StochasticAdamW, StochasticMuon, "but StochasticMuon keeps .'momentum_buffer'."),
        (partial(torch.optim.AdamW, amsgrad=True), StochasticAdamW, "no `amsgrad`"),
        (partial(torch.optim.SGD, maximize=True), StochasticSGD, "no `maximize`"),
    ],
)
def test_the_state_of_another_algorithm_is_refused(saver, loader, message):
    params = parameters()
    train(saved := saver(params), params, [0])
    with pytest.raises(UserError, match=message):
        loader(params).load_state_dict(saved.state_dict())


def test_a_grad_scaler_and_a_scheduler_of_the_momentum_work_as_with_torch():
    results = []
    for kind in (StochasticAdamW, torch.optim.AdamW):
        params, scaler = parameters(), torch.amp.GradScaler("cpu")
        optimizer = kind(params)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        for factor in (1, math.inf, 2, 3):
            optimizer.zero_grad()
            scaler.scale(sum(param.square().sum() for param in params) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        results.append(params)
    torch.testing.assert_close(*results)


def test_a_master_weight_is_taken_afresh_once_it_is_deleted():
    params = parameters(dtype=BF16)
    optimizer = StochasticAdamW(params, lr=0, master_weights=True)
    train(optimizer, params, [0])
    nn.init.ones_(params[0])
    del optimizer.state[params[0]]["master"]
    train(optimizer, params, [1])
    assert (optimizer.state[params[0]]["master"] == 1).all() and (params[0] == 1).all()


def test_parameters_that_are_strided_moved_or_added_later(device):
    results = []
    for kind in (StochasticAdamW, torch.optim.AdamW):
        params = parameters(device, shapes=[(4, 3, 2, 2), (5,), (6,)])
        params[0].data = params[0].data.contiguous(memory_format=torch.channels_last)
        optimizer = kind(params[:2], lr=0.1)
        train(optimizer, params, [0])
        params[1].data = params[1].data.clone()
        train(optimizer, params, [1])
        params[0].detach().mul_(2)
        train(optimizer, params, [2])
        optimizer.add_param_group({"params": params[2:]})
        train(optimizer, params, [3])
        results.append(params)
    torch.testing.assert_close(*results)


def test_autograd_sees_that_the_weights_changed(device):
    params = parameters(device)
    loss = params[0].square().sum()
    train(StochasticAdamW(params), params, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_step_compiles_once_and_without_a_break(where):
    torch.compiler.reset()
    results = []
    for wrap in (partial(torch.compile, fullgraph=True, backend="aot_eager"), lambda function: function):
        params = parameters(where, BF16)
        optimizer = StochasticAdamW(params, state_dtype=BF16)
        step = wrap(scaled_step)
        with torch._dynamo.config.patch(error_on_recompile=True):
            for number in range(3):
                set_grads(params[:2], number)
                optimizer.param_groups[0]["lr"] = 0.1 / (number + 1)
                step(optimizer, torch.tensor(0.5, device=where))
        results.append(snapshot(optimizer, params))
    assert_same(*results)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"lr": "1e-3"},
        {"lr": math.nan},
        {"betas": (0.9, 1)},
        {"state_dtype": torch.half},
        {"rounding": "up"},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(UserError, match=next(iter(options))):
        StochasticAdamW(parameters(), **options)


def test_an_option_that_only_torch_has_and_a_scale_on_the_host_are_refused():
    with pytest.raises(UserError, match="no `maximize`"):
        StochasticAdamW([{"params": parameters(), "maximize": True}])
    with pytest.raises(UserError, match="0-dim tensor"):
        scaled_step(StochasticAdamW(parameters()), 0.5)


def test_unusable_parameters_and_state_are_named():
    half = parameters(dtype=torch.half)
    with pytest.raises(UserError, match=r"w is torch\.float16"):
        train(StochasticAdamW([("w", half[0])]), half, [0])

    table = nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(UserError, match="weight has a sparse gradient"):
        StochasticAdamW(table.named_parameters()).step()

    params = parameters()
    optimizer, other = StochasticAdamW(params), StochasticAdamW(parameters(shapes=[(64, 70), (33,), ()]))
    other.allocate_state()
    train(optimizer, params, [0])
    before = snapshot(optimizer, params)
    with pytest.raises(UserError, match=r"\(64, 70\).*\(70, 64\)"):
        optimizer.load_state_dict(other.state_dict())
    assert_same(snapshot(optimizer, params), before)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "make", [StochasticAdamW, partial(StochasticAdamW, offload=True), StochasticMuon], ids=["adamw", "offload", "muon"]
)
def test_the_host_may_run_many_steps_ahead(make):
    results = []
    for ahead in (False, True):
        params = parameters("cuda", BF16)
        optimizer, scale = make(params, state_dtype=BF16), torch.tensor(0.5, device="cuda")
        train(optimizer, params, [0], grad_scale=scale)
        grads = []  # all alive at once, so each step sees new addresses
        for step in range(8):
            set_grads(params, step)
            grads.append([param.grad for param in params])
        if ahead:
            torch.cuda._sleep(200_000_000)
        for step_grads in grads:
            for param, grad in zip(params, step_grads, strict=True):
                param.grad = grad
            with no_synchronisation():
                scaled_step(optimizer, scale)
            if not ahead:
                torch.cuda.synchronize()
        results.append(snapshot(optimizer, params))
    assert_same(*results)


@each_optimizer
def test_loading_leaves_an_earlier_state_dict_alone_and_keeps_what_a_wrapper_added(make, device):
    params = parameters(device)
    optimizer = make(params)
    train(optimizer, params, [0])
    early = copy.deepcopy(optimizer.state_dict())
    optimizer.state[params[0]] |= {"slow": torch.ones(2, device=device), "count": 3}
    train(optimizer, params, [1, 2])
    late = optimizer.state_dict()
    expected = copy.deepcopy(late["state"])
    for state in (early, late):
        optimizer.load_state_dict(state)
    torch.testing.assert_close(optimizer.state_dict()["state"], expected, rtol=0, atol=0)


def test_torchs_sgd_takes_over():
    theirs, ours = parameters(), parameters()
    optimizer, reference = StochasticSGD(ours, momentum=0.9), torch.optim.SGD(theirs, momentum=0.9)
    train(optimizer, ours, range(2))
    successor = torch.optim.SGD(ours)
    successor.load_state_dict(optimizer.state_dict())
    train(successor, ours, range(2, 4))
    train(reference, theirs, range(4))
    torch.testing.assert_close(ours, theirs)
