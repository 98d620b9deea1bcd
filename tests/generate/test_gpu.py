"""Decoding steps as CUDA graphs, and what can be shown of them without a GPU."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from lamella import kernels
from lamella.generate import batching
from lamella.generate.requests import Request, Sampling
from lamella.kernels.decoding.attention import decode_attention
from lamella.models import Decoder
from lamella.pretrained.probe import reference_functions
from tests.generate.support import HYBRID, PROMPTS, assert_scored_alike, greedy, load, sampler_for, sampler_of
from tests.kernels.compare import TOLERANCE, relative_error
from tests.support.families import tiny_family
from tests.support.layouts import randomised

WINDOWED = replace(HYBRID, latent=None, delta_net=None, kv_heads=2, window=6, unwindowed_layers=frozenset({1}))
# They end at different times, by their limits and by stop tokens in the middle of a burst.
REQUESTS = [Request(PROMPTS[index % 5], index, 3 + 7 * index % 38) for index in range(11)]
SAMPLED = Sampling(temperature=0.9, stop_tokens=range(8))


def test_bursts_and_rounded_widths_change_no_token(monkeypatch):
    monkeypatch.setattr(batching, "_FREE_WIDTH", 2)
    sampler, widths = sampler_of(randomised(Decoder(HYBRID)), slots=6), []
    expected = sampler.generate(REQUESTS, SAMPLED)
    sampler._burst = 16
    sampler.graphs = SimpleNamespace(begin=lambda _: None, run=lambda width, step: widths.append(width) or step())
    assert [each.tokens for each in sampler.generate(REQUESTS, SAMPLED)] == [each.tokens for each in expected]
    assert {each.finish_reason for each in expected} == {"stop", "length"}
    assert {6, 2} <= set(widths) <= {6, 4, 2}


@pytest.mark.gpu
@pytest.mark.parametrize("config", [WINDOWED, HYBRID], ids=["windowed", "latent-recurrent"])
def test_graphs_give_the_trainers_log_probs_and_follow_new_weights(config, monkeypatch):
    monkeypatch.setattr(batching, "_FREE_WIDTH", 2)
    model = randomised(Decoder(config))
    sampler = sampler_of(model, "cuda", slots=6)
    for _ in range(2):
        replays = sampler.graphs.replays
        completions = sampler.generate(REQUESTS, SAMPLED)
        assert sampler.graphs.replays > replays + 10
        on_cpu = Decoder(config)
        on_cpu.load_state_dict(model.state_dict())
        assert_scored_alike(on_cpu, REQUESTS, completions, SAMPLED.temperature, tolerance=1e-3)
        for parameter in model.parameters():
            parameter.data = parameter.data * 0.9  # in other memory, too


@pytest.mark.gpu
def test_a_step_that_waits_for_the_device_runs_without_a_graph():
    model = randomised(Decoder(WINDOWED))
    sampler = sampler_of(model, "cuda", slots=6)
    expected = sampler.generate(REQUESTS, SAMPLED)
    model.norm.register_forward_pre_hook(lambda _, inputs: inputs[0] * (inputs[0].isfinite().all().item()))
    sampler = sampler_of(model, "cuda", slots=6)
    assert sampler.generate(REQUESTS, SAMPLED) == expected
    assert sampler.graphs.replays == 0


@pytest.mark.gpu
@pytest.mark.parametrize("positions", [[1499], [*range(0, 1500, 40)]], ids=["split", "whole"])
def test_attention_at_the_size_of_llama(positions):
    rows, positions = torch.arange(len(positions), device="cuda"), torch.tensor(positions, device="cuda")
    q, k, v = (torch.randn(len(rows), heads, 64, device="cuda").bfloat16() for heads in (32, 8, 8))
    keys, values = torch.randn(2, len(rows), 8, 1500, 64, device="cuda").bfloat16()
    with kernels.use_backend("reference"):
        expected = decode_attention(*(x.double() for x in (q, k, v, keys, values)), positions)
    assert relative_error(decode_attention(q, k, v, keys, values, positions), expected) < TOLERANCE[torch.bfloat16]
    assert torch.equal(keys[rows, :, positions], k) and torch.equal(values[rows, :, positions], v)


@pytest.mark.gpu
def test_qwen3_5_gives_transformers_tokens_from_graphs(tmp_path):
    folder = str(tiny_family(tmp_path / "model", "qwen3.5"))
    with sampler_for(folder, device="cuda", dtype="float32") as sampler:
        completions = sampler.generate(REQUESTS[:5], Sampling())
        assert sampler.graphs.replays > 10
    with reference_functions(reference := load(folder)):  # FLA, if it is installed, takes no tensors on a CPU.
        tokens, log_probs = zip(*greedy(reference, REQUESTS[:5]), strict=True)
    assert tuple(each.tokens for each in completions) == tokens
    torch.testing.assert_close([each.log_probs for each in completions], list(log_probs), rtol=0, atol=1e-3)
