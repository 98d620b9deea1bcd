"""A Megatron-style block passes; with any one bug planted, it fails at the right line and is told the fix."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from lamella import spmd
from lamella.spmd import S, SpmdTypeError
from tests.spmd import megatron
from tests.support.ranks import run_ranks

SUM = "y = spmd.all_reduce(y, tp, src=P, dst=I)"
SCATTER = "spmd.reduce_scatter(partial, tp, src=P, dst=S(1))"
SUM_NORM = "spmd.all_reduce(block.attention_norm.weight.grad, block.tp, src=P, dst=R, inplace=True)"
ALL_REDUCE = "spmd.all_reduce(x, tp, src=P"

# name: (right text, wrong text, the line that is blamed, words of the fix)
BUGS = {
    "no all-reduce after a row-parallel linear": (SUM, "pass", "return x + y", f"{ALL_REDUCE}, dst=I)"),
    "no all-reduce in the backward before a column-parallel linear": (
        "spmd.convert(self.mlp_norm(x), tp, src=I, dst=R)",
        "self.mlp_norm(x)",
        "self.up(h)",
        "spmd.convert(x, tp, src=I, dst=R)",
    ),
    "a nonlinearity on a partial": ("y = self.down(hidden)", "y = self.down(hidden).relu()", ".relu()", ALL_REDUCE),
    "a slice in place of reduce-scatter": (
        SCATTER,
        "partial.chunk(tp.size(), 1)[tp.rank()]",
        "x + attended",
        "spmd.reduce_scatter(x, tp, src=P, dst=S(1))",
    ),
    "a bias added before the sum": (
        SUM,
        f"y = y + self.down_bias\n        {SUM}",
        "y = y + self.down_bias",
        "add afterwards",
    ),
    "an unsummed norm gradient": (SUM_NORM, "pass", "optimizer.step()", "spmd.all_reduce(p.grad, tp, src=P, dst=R"),
    "a gradient summed twice": (SUM_NORM, f"{SUM_NORM}; {SUM_NORM}", "; spmd.all_reduce", "remove the reduction"),
    "a norm weight typed I under sequence parallelism": (
        '"attention_norm.weight": R',
        '"attention_norm.weight": I',
        "self.attention_norm(x), tp",
        "src=I, dst=R",
    ),
    "a gather whose backward does not sum": ("src=S(1), dst=R)", "src=S(1), dst=I)", "self.qkv(h)", "src=I, dst=R"),
    "a gather along the wrong dimension": (
        "(x, tp, src=S(1), dst=I)",
        "(x, tp, src=S(0), dst=I)",
        "src=S(0)",
        "src=S(1)",
    ),
    "no gather before attention": (
        "spmd.all_gather(self.attention_norm(x), tp, src=S(1), dst=R)",
        "self.attention_norm(x)",
        "self.qkv(h)",
        "spmd.all_gather(x, tp, src=S(1), dst=R)",
    ),
    "a softmax over sharded features": ("F.gelu(self.up(h))", "self.up(h).softmax(-1)", "softmax", "src=S(2), dst=R"),
    "a raw all-reduce, which has no backward": (
        SUM,
        "torch.distributed.all_reduce(y, group=tp)",
        "group=tp",
        "spmd.all_reduce",
    ),
    "a loss that every rank counts": (
        "loss.backward()",
        "spmd.invariant_to_replicate(loss, block.tp).backward()",
        ".backward()",
        "src=R, dst=P",
    ),
    "dropout on I": ("return x + y +", "return x + F.dropout(y) +", "F.dropout", "seed"),
    "noise on R": ("F.gelu(self.up(h))", "F.gelu(self.up(h + torch.randn_like(h)))", "randn_like", "seed"),
    "floor division of P": (SUM, f"y = y // 1\n        {SUM}", "y // 1", ALL_REDUCE),
    "a bit cast of P": (SUM, f"y = y.view(torch.int32)\n        {SUM}", "torch.int32", ALL_REDUCE),
}

# These are well typed. name: (right text, wrong text, words of the error)
NUMERIC_BUGS = {
    "a mean in place of a sum": (SUM, f"{SUM} / tp.size()", "output 0 is the first to differ"),
    "a wrong scale factor": (
        "self.out(self.attend(h))",
        "self.out(self.attend(h) / tp.size())",
        "of out is the first.*0.5 times",
    ),
    "a wrong factor in the backward only": (
        "y = self.down(hidden)",
        "y = self.down(2 * hidden - hidden.detach())",
        "gradient of the output of up is the first.*2 times",
    ),
    "the wrong shard on a rank": ("[tp.rank()]", "[1 - tp.rank()]", "parameter qkv.weight is the first.*wrong shard"),
    "replicas that differ": ("own.clone()", "own + tp.rank()", "out_bias is typed R on tp, but ranks"),
    "a rank's own number in I": (
        "return x + y +",
        "return x * (1 + tp.rank()) + y +",
        r"(?s)typed I on tp.*1 \+ tp.rank",
    ),
}


def planted(folder, right="", wrong=""):
    text = Path(megatron.__file__).read_text()
    assert not right or text.count(right) == 1
    path = Path(folder, f"block_{dist.get_rank()}_{abs(hash(wrong + right))}.py")
    path.write_text(text.replace(right, wrong))
    return SimpleNamespace(**runpy.run_path(str(path)))


def set_up(module, tp):
    torch.manual_seed(0)
    with spmd.no_typecheck():
        plain, x = megatron.Plain(), torch.randn(2, 8, megatron.WIDTH)
        block = module.Parallel(plain, tp)
        own = x.chunk(tp.size(), 1)[tp.rank()].clone().requires_grad_()
    with spmd.typecheck(numeric=False):
        spmd.assert_parameter_types(block, module.TYPES)
    return plain, x, block, spmd.assert_type(own, S(1))


@pytest.mark.parametrize("local", [True, False])
def test_the_right_block_passes(tp, local):
    with spmd.typecheck(local=local):
        megatron.train_step(*set_up(megatron, tp)[2:])


@pytest.mark.parametrize("name", BUGS)
def test_types_catch(tp, tmp_path, name):
    right, wrong, line, fix = BUGS[name]
    module = planted(tmp_path, right, wrong)
    with pytest.raises(SpmdTypeError) as caught, spmd.typecheck(local=False):
        module.train_step(*set_up(module, tp)[2:])
    assert line in caught.value.source and fix in caught.value.fix, caught.value


def outcome(function, *args):
    try:
        function(*args)
    except SpmdTypeError as error:
        return str(error)
    return ""


def on_real_ranks(folder):
    tp, results = dist.group.WORLD, {}
    with spmd.set_current_mesh({"tp": tp}), spmd.typecheck(local=False):
        for name, (right, wrong, _) in {"right": ("", "", ""), **NUMERIC_BUGS}.items():
            plain, _, block, own = set_up(planted(folder, right, wrong), tp)
            results[name] = outcome(spmd.compare, block, plain, own)

        dropping = planted(folder, *BUGS["dropout on I"][:2])
        for name, seed in (("same seed", 0), ("own seed", tp.rank())):
            *_, block, own = set_up(dropping, tp)
            torch.manual_seed(seed)
            with spmd.shared_generator(tp), spmd.typecheck(numeric=True):
                results[name] = outcome(dropping.train_step, block, own)

        plain, x, block, own = set_up(megatron, tp)
        with spmd.typecheck(numeric=True):
            megatron.train_step(block, own)
    plain(x).square().mean().backward()
    results["gradients"] = {name: (p.grad, plain.get_parameter(name).grad) for name, p in block.named_parameters()}
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_ranks(2, on_real_ranks, tmp_path_factory.mktemp("blocks"))[1]


def test_the_right_block_has_the_gradients_of_one_device(results):
    assert results["right"] == ""
    for name, (found, whole) in results["gradients"].items():
        type_ = megatron.TYPES[name]
        torch.testing.assert_close(found, whole.chunk(2, type_.dim)[1] if isinstance(type_, S) else whole)


@pytest.mark.parametrize("name", NUMERIC_BUGS)
def test_numbers_catch(results, name):
    assert re.search(NUMERIC_BUGS[name][2], results[name]), results[name]


def test_real_ranks_are_asked_about_their_generators(results):
    assert results["same seed"] == "" and "generators differ" in results["own seed"]


def test_numbers_need_real_ranks(tp):
    with spmd.typecheck(numeric=True), pytest.raises(SpmdTypeError, match="real ranks"):
        torch.ones(2)
