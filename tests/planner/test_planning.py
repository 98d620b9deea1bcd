import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import lamella
from lamella.backward.footprint import trace_footprint
from lamella.backward.recompute.tiling import tile
from lamella.kernels import residual_norm
from lamella.models import Decoder, DecoderConfig, ExpertsConfig, GatedMLP
from lamella.models.footprint import decoder_footprint
from lamella.models.formats import use_format
from lamella.models.linear import Adapter, Segment, adapt
from lamella.planner import planning
from tests.support.tiny import chat_rows, read_jsonl, tiny_config, tiny_model

GIB = 2**30
SHAPES = {"8b": (4096, 14_336, 32, 32), "14b": (5120, 17_408, 40, 40), "70b": (8192, 28_672, 80, 64)}


def shape(folder, name):
    hidden, intermediate, layers, heads = SHAPES[name]
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers}
    transformers.LlamaConfig(
        vocab_size=128_256, num_attention_heads=heads, num_key_value_heads=8, **sizes
    ).save_pretrained(folder)
    return folder


def test_less_memory_gives_leaner_and_slower_plans(tmp_path):
    model = shape(tmp_path, "8b")
    plans = [lamella.plan(model, seq_len=8192, batch_size=1, memory=f"{size}GiB") for size in (140, 76, 65, 40)]
    assert all(plan["fits"] and plan["peak_bytes"] < plan["budget_bytes"] for plan in plans)
    assert [plan["breakdown"]["parameters"] for plan in plans] == [2 * 8_030_261_248] * 4
    assert set(plans[0]["policies"]) == {"keep"}
    assert set(plans[1]["policies"]) == {"keep", "selective"}
    assert "recompute" in plans[2]["policies"]
    assert [plan["offload_optimizer"] for plan in plans] == [False, False, False, True]
    speeds = [plan["tokens_per_s"] for plan in plans]
    assert speeds == sorted(speeds, reverse=True)


@pytest.mark.parametrize(("name", "seq_len"), [("8b", 131_072), ("14b", 4096)])
def test_jobs_beyond_the_card_fit_with_the_host(tmp_path, name, seq_len):
    plan = lamella.plan(shape(tmp_path, name), seq_len=seq_len, batch_size=1, memory="79GiB")
    assert plan["fits"]
    assert 0 < plan["host_bytes"] < 100 * GIB


def test_a_misfit_names_a_layout_that_fits(tmp_path):
    options = {"seq_len": 4096, "batch_size": 64, "memory": "80GiB"}
    plan = lamella.plan(shape(tmp_path, "70b"), **options)
    assert not plan["fits"]
    layout = plan["advice"].split("--parallel ")[1].split(", ")[0].rstrip(".")
    assert lamella.plan(tmp_path, parallel=layout, **options)["fits"]


def test_layouts_are_ranked(tmp_path):
    plan = lamella.plan(shape(tmp_path, "70b"), seq_len=4096, batch_size=32, memory="80GiB", devices=32)
    assert plan["parallel"] == plan["layouts"][0]["parallel"]
    assert all(lamella.parallel.Layout.parse(each["parallel"]).world_size == 32 for each in plan["layouts"])
    speeds = [each["tokens_per_s"] for each in plan["layouts"]]
    assert len(speeds) > 1
    assert speeds == sorted(speeds, reverse=True)


def test_sharding_gives_back_the_other_ranks_share_of_the_state(tmp_path):
    model, options = shape(tmp_path, "8b"), {"seq_len": 8192, "policy": "keep", "memory": "200GiB"}
    alone = lamella.plan(model, batch_size=1, **options)
    sharded = lamella.plan(model, batch_size=8, parallel="fsdp=8", **options)
    state, outside, block = 3 * 2 * 8_030_261_248, 2 * 2 * 128_256 * 4096, 2 * 218_112_000
    # With long rows the peak is at the loss, before any gradient is reduced.
    whole_and_gathering = sharded["peak_bytes"] - (alone["peak_bytes"] - state * 7 / 8)
    assert 2 * outside < whole_and_gathering < 2 * outside + 3 * block


@pytest.mark.parametrize("microbatches", [1, 2])
def test_with_short_rows_a_sharded_step_peaks_as_the_embedding_and_head_are_reduced(tmp_path, microbatches):
    options = {"seq_len": 16, "batch_size": 8 * microbatches, "micro_batch_size": 1, "memory": "200GiB"}
    parts = lamella.plan(shape(tmp_path, "8b"), parallel="fsdp=8", **options)["breakdown"]
    shards, outside_in_fp32 = 4 * 8_030_261_248 / 8, 4 * 2 * 128_256 * 4096
    assert parts["activations"] == 0
    assert parts["gradients"] == pytest.approx(shards + outside_in_fp32, rel=0.1)


def test_a_run_fits_itself_without_changing_its_result(tmp_path, monkeypatch):
    model = tiny_model(tmp_path / "model", intermediate_size=256)
    monkeypatch.setattr(planning, "_TILE_TOKENS", 48)

    def run(name, **options):
        trainer = lamella.Trainer(
            model, chat_rows(100), out=tmp_path / name, steps=3, quiet=True, device="cpu", **options
        )
        trainer.fit()
        return trainer.engine.memory, [
            r[key] for r in read_jsonl(tmp_path / name / "metrics.jsonl") for key in ("loss", "grad_norm")
        ]

    roomy, expected = run("roomy")
    assert (roomy.microbatches, roomy.tile_tokens) == (1, None)
    with pytest.raises(lamella.UserError, match=r"does not fit.*would with ([\d.]+ MiB)") as refusal:
        run("none", memory="100KiB")
    enough = float(str(refusal.value).split("would with ")[1].split()[0]) + 0.1
    lean, found = run("lean", memory=f"{enough}MiB")
    assert lean.micro_batch_size == 1
    assert lean.tile_tokens == 48
    assert found == pytest.approx(expected, rel=1e-5)


def cross_entropy(logits, batch):
    total = F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum")
    return lamella.Loss(total, (batch["targets"] != -100).sum())


@pytest.mark.parametrize("layout", ["", "tp=4"])
def test_a_loss_of_ones_own_is_charged_for_whole_logits(tmp_path, layout):
    options = {"seq_len": 8192, "batch_size": 1, "memory": "200GiB", "policy": "recompute", "parallel": layout}
    logits = 8192 * 128_256
    fused, own = (lamella.plan(shape(tmp_path, "8b"), task=task, **options) for task in ("sft", cross_entropy))
    assert fused["breakdown"]["activations"] < 14 * logits < own["breakdown"]["activations"] < 20 * logits


class ByName(lamella.Task):
    def inputs(self, model, batch, state):
        return lamella.Inputs(kwargs={"inputs": batch["input_ids"], "positions": batch["positions"]})

    def loss(self, outputs, batch, state):
        return cross_entropy(outputs, batch)


@pytest.mark.filterwarnings("ignore:.*runs on transformers' own code")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_run_plans_for_the_logits_that_its_task_takes(tmp_path, family):
    model = tiny_model(tmp_path / "model", family, vocab_size=4096)
    options = {"seq_len": 64, "batch_size": 2, "micro_batch_size": 2, "policy": "keep", "device": "cpu"}
    peaks = []
    for index, task in enumerate(["sft", cross_entropy, ByName]):
        trainer = lamella.Trainer(model, chat_rows(4), task, out=tmp_path / str(index), steps=1, quiet=True, **options)
        trainer.fit()
        peaks.append(trainer.engine.memory.peak_bytes)
        assert peaks[-1] == lamella.plan(model, task=task, **options)["peak_bytes"]
        assert (trainer.engine.memory.breakdown["activations"] > 16 * 2 * 64 * 4096) == (task != "sft")
    assert peaks[0] < peaks[1] == peaks[2]


def test_gpt2_is_planned_at_its_own_length_and_with_lora(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    whole, adapted = (lamella.plan(tmp_path, memory="80GiB", lora_rank=rank) for rank in (None, 8))
    assert whole == lamella.plan(tmp_path, memory="80GiB", seq_len=1024)
    assert whole["breakdown"]["parameters"] == 2 * 124_439_808
    # The inputs and outputs of a block's four layers add up to 16 widths.
    adapters = 12 * 8 * 16 * 768
    assert adapted["breakdown"]["parameters"] == 2 * (124_439_808 + adapters)
    assert adapted["breakdown"]["optimizer"] == 2 * 2 * adapters
    assert 0 < adapted["breakdown"]["activations"] < whole["breakdown"]["activations"]


def test_lora_fits_where_the_whole_model_does_not(tmp_path):
    model, options = shape(tmp_path, "8b"), {"seq_len": 2048, "batch_size": 1, "memory": "24GiB"}
    assert "--lora-rank 16" in lamella.plan(model, **options)["advice"]
    plan = lamella.plan(model, lora_rank=16, **options)
    assert plan["fits"]
    assert plan["breakdown"]["optimizer"] == 2 * 2 * 41_943_040  # PEFT's count for all linear layers


def test_tracing_counts_what_autograd_saves():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8)) for _ in range(2)))
    block = trace_footprint(model, ["0", "1"], (torch.zeros(1, 5, 8),), {}).blocks[1]
    assert block.kept == {"keep": 5 * (8 + 32) * 4, "selective": 5 * (8 + 32) * 4, "recompute": 5 * 8 * 4}
    assert block.flops == 2 * 2 * 5 * 8 * 32
    assert not any(parameter.is_meta for parameter in model.parameters())


def test_the_decoders_count_of_operations_is_pytorchs():
    config = DecoderConfig.from_hugging_face(tiny_config())
    traced = trace_footprint(Decoder(config), ["blocks.0", "blocks.1"], (torch.zeros(1, 64, dtype=torch.int64),), {})
    forward = sum(block.flops for block in traced.blocks) + traced.outside.flops
    # PyTorch counts the masked half of attention too.
    assert 3 * forward == 64 * config.flops_per_token(context=64)


@pytest.mark.parametrize("policy", ["keep", "recompute"])
def test_tiling_keeps_values_and_gradients(policy):
    model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(8), GatedMLP(8, 16, bias=True)) for _ in range(2)))
    x = torch.randn(2, 11, 8, requires_grad=True)

    def results():
        y = model(x)
        return y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])

    expected = results()
    for block in model:
        tile(block[1], 5)
    lamella.backward.wrap(model, policy)
    torch.testing.assert_close(results(), expected)


def test_tiles_are_rebuilt_with_the_same_dropout():
    layer, x = nn.Dropout(), torch.ones(1, 64, 4, requires_grad=True)
    tile(layer, 8)
    y = layer(x)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_many_tiles_do_not_add_rounding_error():
    layer = nn.Linear(4, 4).bfloat16()
    tile(layer, 1)
    layer(torch.ones(1, 1024, 4, dtype=torch.bfloat16)).sum().backward()
    assert torch.equal(layer.weight.grad, torch.full_like(layer.weight, 1024))


def saved_bytes(y, resident):
    shared = {tensor.untyped_storage()._cdata for tensor in resident}
    saved = {tensor.untyped_storage()._cdata: tensor.untyped_storage().nbytes() for tensor in y.grad_fn.saved_tensors}
    return sum(size for storage, size in saved.items() if storage not in shared)


def use_fp8(model):
    use_format(model, "fp8")


def use_lora(model):
    block = model.requires_grad_(False).blocks["0"]
    for layer in (block.attention.qkv, block.attention.out, block.mlp.down):
        adapt(layer, Adapter(4, 1))
    adapt(block.mlp.gate_up, Adapter(4, 1, segments=(Segment(), Segment())))


@pytest.mark.parametrize("change", [None, use_fp8, use_lora], ids=["plain", "fp8", "lora"])
@pytest.mark.parametrize("policy", ["keep", "selective", "recompute"])
@pytest.mark.parametrize("parted", [False, True], ids=["fused", "parted as by tp"])
def test_a_compiled_block_keeps_what_the_planner_counts(policy, change, parted, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(residual_norm, "MIN_WIDTH", 0)
    with torch.device("meta"):
        sizes = {"hidden_size": 128, "intermediate_size": 448, "heads": 2, "kv_heads": 1, "head_dim": 64}
        model = Decoder(DecoderConfig(vocab_size=64, layers=1, **sizes)).bfloat16()
        x = torch.empty(1, 1024, 128, dtype=torch.bfloat16, requires_grad=True)
        rotation = model.rope(torch.zeros(1, 1024))
    if change:
        change(model)
    footprint = decoder_footprint(model, 1024, on_gpu=True).blocks[0]
    if parted:
        model.blocks["0"].mlp.down.register_forward_hook(lambda module, inputs, output: output)
    lamella.backward.wrap(model, policy, blocks=["blocks.0"], compile={"backend": "aot_eager_decomp_partition"})
    with lamella.kernels.use_backend("triton"):
        y = model.blocks["0"](x, *rotation)
    kept = saved_bytes(y, [*model.parameters(), *rotation])
    assert kept == pytest.approx(footprint.kept[policy] + parted * footprint.unfused.get(policy, 0), rel=0.02)


@pytest.mark.parametrize("policy", ["keep", "selective", "recompute"])
def test_compiled_fp8_experts_keep_what_the_planner_counts(policy):
    pytest.importorskip("triton")
    with torch.device("meta"):
        sizes = {"hidden_size": 128, "intermediate_size": 448, "heads": 2, "kv_heads": 1, "head_dim": 64}
        experts = ExpertsConfig(layers=frozenset({0}), count=4, top_k=2, width=448)
        model = Decoder(DecoderConfig(vocab_size=64, layers=1, experts=experts, **sizes)).bfloat16()
        x = torch.empty(1, 1024, 128, dtype=torch.bfloat16, requires_grad=True)
        rotation = model.rope(torch.zeros(1, 1024))
    use_fp8(model)
    footprint = decoder_footprint(model, 1024, on_gpu=True).blocks[0]
    lamella.backward.wrap(model, policy, blocks=["blocks.0"], compile={"backend": "aot_eager_decomp_partition"})
    with lamella.kernels.use_backend("triton"):
        y = model.blocks["0"](x, *rotation)
    expected = footprint.kept[policy] + footprint.fixed.get(policy, 0)
    assert saved_bytes(y, [*model.parameters(), *rotation]) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("compile", [False, {"backend": "aot_eager_decomp_partition"}], ids=["eager", "compiled"])
def test_a_rebuilt_block_does_not_run_its_mlp_forward(compile):
    pytest.importorskip("triton")
    with torch.device("meta"):
        sizes = {"hidden_size": 128, "intermediate_size": 448, "heads": 2, "kv_heads": 1, "head_dim": 64}
        model = Decoder(DecoderConfig(vocab_size=64, layers=1, **sizes)).bfloat16()
        x = torch.empty(1, 64, 128, dtype=torch.bfloat16, requires_grad=True)
        rotation = model.rope(torch.zeros(1, 64))
    model.blocks["0"].mlp.recompute = True
    lamella.backward.wrap(model, "recompute", blocks=["blocks.0"], compile=compile)
    with lamella.kernels.use_backend("triton"):
        model.blocks["0"](x, *rotation).sum().backward()
        with torch.profiler.profile() as profile:
            model.blocks["0"](x, *rotation).sum().backward()
    calls = {event.key: event.count for event in profile.key_averages()}
    assert (calls["lamella::attention"], calls["lamella::gated_linears"]) == (2, 1)
    assert all(parameter.grad is not None for parameter in model.blocks.parameters())


def test_only_recomputed_blocks_recompute_their_mlp_and_only_during_the_run(tmp_path):
    model = Decoder(DecoderConfig.from_hugging_face(tiny_config()))
    rows = [{"input_ids": torch.arange(8), "targets": torch.arange(8)}] * 4
    for policy in ("recompute", "selective"):
        trainer = lamella.Trainer(model, rows, out=tmp_path / policy, steps=1, policy=policy, quiet=True, device="cpu")
        during = {block.mlp.recompute for _ in trainer.steps() for block in model.blocks.values()}
        assert during == {policy == "recompute"}
        assert not any(block.mlp.recompute for block in model.blocks.values())


def test_a_plan_says_what_it_assumes_and_refuses_devices_that_it_cannot_use(tmp_path):
    folder = shape(tmp_path, "8b")
    alone, shared = (lamella.plan(folder, device="cpu", parallel=layout) for layout in ("", "dp=4"))
    assert alone["seq_len"] == 2048
    assert shared["budget_bytes"] < alone["budget_bytes"] / 2
    with pytest.raises(lamella.UserError, match="fewer --devices"):
        lamella.plan(folder, batch_size=1, devices=4099, memory="80GiB")


def test_state_stays_on_the_card_as_far_as_it_fits(tmp_path):
    options = {"seq_len": 4096, "batch_size": 1, "memory": "78GiB"}
    wide, narrow = (lamella.plan(shape(tmp_path, "14b"), state_dtype=dtype, **options) for dtype in ("auto", "int8"))
    assert 0 < narrow["offloaded_share"] < wide["offloaded_share"] < 1
    assert narrow["tokens_per_s"] > wide["tokens_per_s"] and "% of the moments in host memory" in wide["summary"]
    for plan, size in [(wide, 4), (narrow, 2 + 2 / 32)]:
        assert 0.94 < plan["peak_bytes"] / plan["budget_bytes"] <= 0.96
        state = (plan["breakdown"]["optimizer"] - 3 * 2**27) / (1 - plan["offloaded_share"])
        assert state == pytest.approx(plan["breakdown"]["parameters"] / 2 * size, rel=1e-3)


def test_float16_is_charged_for_master_weights_and_int8_for_rows_without_whole_blocks(tmp_path):
    def bytes_an_element(folder, **options):
        breakdown = lamella.plan(folder, memory="900GiB", **options)["breakdown"]
        return 2 * breakdown["optimizer"] / breakdown["parameters"]

    assert bytes_an_element(shape(tmp_path, "8b"), dtype="float16") == pytest.approx(12)
    tiny_config(hidden_size=48, intermediate_size=80, head_dim=12).save_pretrained(tmp_path)
    assert bytes_an_element(tmp_path, state_dtype="int8") == pytest.approx(4)


def test_weights_are_streamed_within_the_host_memory_or_the_refusal_says_how_much_it_takes(tmp_path):
    options = {"seq_len": 2048, "batch_size": 2, "memory": "22GiB"}
    refused = lamella.plan(shape(tmp_path, "8b"), host_memory="16GiB", **options)
    enough = refused["advice"].split("--host-memory ")[1].split()[0]
    plan = lamella.plan(tmp_path, host_memory=enough, **options)
    assert not refused["fits"] and plan["fits"] and 0 < len(plan["streamed_blocks"]) <= 32
    # Weights, gradients and two moments, all in bfloat16, are on one side or the other.
    assert plan["host_bytes"] + plan["peak_bytes"] > 8 * 8.03e9 > plan["host_bytes"] > 8 * 8.03e9 - 22 * GIB
