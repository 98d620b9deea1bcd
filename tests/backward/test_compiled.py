import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from lamella.backward import Runtime, Statistics, wrap
from tests.backward.models import (
    EAGER_GRAPHS,
    batch,
    chain_of,
    cnn,
    cnn_loss,
    decoder,
    decoder_loss,
    gradients,
    mlp,
    mlp_loss,
    twins,
)


class Graphs:
    """A backend that keeps the operators of each forward and backward graph."""

    def __init__(self):
        self.forward, self.backward = [], []
        compilers = {"fw_compiler": self._keeper(self.forward), "bw_compiler": self._keeper(self.backward)}
        self.options = {"backend": aot_autograd(**compilers, partition_fn=min_cut_rematerialization_partition)}

    @staticmethod
    def _keeper(graphs):
        def keep(module, inputs):
            graphs.append([str(node.target) for node in module.graph.nodes if node.op == "call_function"])
            return torch._functorch.aot_autograd.make_boxed_func(module.forward)

        return keep


def test_like_blocks_share_a_graph_and_only_cheap_work_is_repeated():
    modes = ["keep", "keep+offload", "selective", "selective+offload", "recompute", "recompute+offload"]
    plain, model = twins(decoder(len(modes)))
    graphs = Graphs()
    handle = wrap(model, modes, compile=graphs.options, passes=[Statistics(at="blocks.2")])
    for _ in range(2):
        torch.testing.assert_close(gradients(model, decoder_loss), gradients(plain, decoder_loss))
    assert len(graphs.forward) == len(graphs.backward) == 3
    assert handle.store.peak_host_bytes > handle.store.host_bytes == 0

    recompute, selective, keep = ([op for op in ops if "mm." in op or "attention" in op] for ops in graphs.backward)
    assert sorted(keep) == sorted(selective)
    # Three of the four products, and attention: the last product feeds nothing in the backward pass.
    assert recompute.count("aten.mm.default") == keep.count("aten.mm.default") + 3
    assert len(graphs.backward[1]) > len(graphs.backward[2])


@pytest.mark.parametrize("policy", ["selective", "recompute"])
def test_dropout_batch_norm_and_in_place_operators(policy):
    plain, model = twins(cnn())
    wrap(model, policy, blocks=["1"], compile=EAGER_GRAPHS)
    for seed in (1, 2):
        torch.testing.assert_close(gradients(model, cnn_loss, seed), gradients(plain, cnn_loss, seed))


@pytest.mark.parametrize("policy", ["selective", "recompute"])
def test_a_block_with_a_graph_break_warns_and_stays_right(policy):
    def block(m, x):
        x = m.norm(m.linear(x))
        torch._dynamo.graph_break()
        return x.sin()

    model = chain_of(block)
    for layer in model:
        layer.norm = nn.BatchNorm1d(8)
    plain, model = twins(model)
    wrap(model, policy, compile=EAGER_GRAPHS)
    with pytest.warns(UserWarning, match="cannot be traced as one graph") as warned:
        torch.testing.assert_close(gradients(model, mlp_loss), gradients(plain, mlp_loss))
    assert sum("one graph" in str(warning.message) for warning in warned) == 1


def test_models_do_not_use_up_each_others_graphs():
    with torch._dynamo.config.patch(recompile_limit=1):
        for width in (2, 3):
            model, graphs = nn.Sequential(nn.Linear(width, 1)), Graphs()
            wrap(model, compile=graphs.options)
            model(torch.ones(width))
            assert len(graphs.forward) == 1


def test_a_wrapped_model_can_be_compiled_whole():
    plain, model = twins(mlp(2, dropout=0.2))
    wrap(model, ["keep", "recompute"])
    model.compile(**EAGER_GRAPHS)
    torch.testing.assert_close(gradients(model, mlp_loss), gradients(plain, mlp_loss))


def test_runtime_compiles_its_blocks_under_its_dtype():
    x, _ = batch(0, 4, 8)
    results = []
    for model, options in zip(twins(mlp(1)), (False, EAGER_GRAPHS), strict=True):
        _, found = Runtime(model, dtype=torch.bfloat16, compile=options).compute_gradients(x, torch.sum)
        results.append(list(found.values()))
    torch.testing.assert_close(*results)
