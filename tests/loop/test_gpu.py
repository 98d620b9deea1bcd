from dataclasses import replace

import pytest
import torch
import transformers

import lamella
from lamella.kernels import residual_norm
from lamella.loop import events
from lamella.planner import planning
from lamella.state import decoder_mapper
from tests.pretrained.test_lora import EXPERTS, LORA
from tests.support.runs import chat, chat_files, trajectory
from tests.support.tiny import chat_rows, read_jsonl, tiny_model

pytestmark = pytest.mark.gpu

SHAPE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "tie_word_embeddings": True}


def trainer(folder, name, **options):
    model = folder / "model" if (folder / "model").exists() else tiny_model(folder / "model", **SHAPE)
    options = {"steps": 6, "lr": 1e-3, "batch_size": 4, "micro_batch_size": 2, "quiet": True} | options
    return lamella.Trainer(model, chat_rows(200), out=folder / name, **options)


def losses(folder):
    return [record["loss"] for record in read_jsonl(folder / "metrics.jsonl")]


def leanest(plan):
    policies = [lamella.backward.Policy("recompute", offload=True)] * len(plan.policies)
    return replace(plan, policies=policies, tile_tokens=48, offload_optimizer=True, offloaded_share=0.5)


def test_the_tuned_path_follows_the_cpu_without_waiting_or_recompiling(tmp_path):
    trainer(tmp_path, "cpu", device="cpu").fit()
    tuned = trainer(tmp_path, "gpu")
    tuned.on(events.StepStarted, lambda event: torch.cuda.set_sync_debug_mode("error" if event.step > 1 else 0))
    tuned.on(events.StepEnded, lambda event: torch.cuda.set_sync_debug_mode(0))
    steps = tuned.steps()
    try:
        next(steps)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert list(steps) == [2, 3, 4, 5, 6]
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=0.01)


def test_the_leanest_plan_follows_the_roomiest(tmp_path, monkeypatch):
    trainer(tmp_path, "roomy", compile=False).fit()
    monkeypatch.setattr(planning, "best_plan", lambda *given, best=planning.best_plan: leanest(best(*given)))
    lean = trainer(tmp_path, "lean")
    lean.fit()
    assert "tiles of 48 tokens, 50% of the moments in host memory" in lean.engine.memory.summary()
    assert losses(tmp_path / "lean") == pytest.approx(losses(tmp_path / "roomy"), rel=0.005)


@pytest.mark.parametrize("policy", ["keep", "recompute"])
def test_fp8_follows_bf16(tmp_path, policy):
    trainer(tmp_path, "bf16", compile=False).fit()
    trainer(tmp_path, "fp8", fp8=True, policy=policy).fit()
    assert losses(tmp_path / "fp8") == pytest.approx(losses(tmp_path / "bf16"), rel=0.01)
    assert losses(tmp_path / "fp8") != losses(tmp_path / "bf16")


@pytest.mark.parametrize(("policy", "lora_rank"), [("keep", None), ("recompute", None), ("selective", 4)])
def test_fp8_experts_follow_bf16(tmp_path, policy, lora_rank):
    tiny_model(tmp_path / "model", "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=72, **SHAPE)
    trainer(tmp_path, "bf16", compile=False, lora_rank=lora_rank).fit()
    trainer(tmp_path, "fp8", fp8=True, policy=policy, lora_rank=lora_rank).fit()
    assert losses(tmp_path / "fp8") == pytest.approx(losses(tmp_path / "bf16"), rel=0.01)


def test_releasing_the_gpu_frees_it_and_changes_nothing(tmp_path):
    trainer(tmp_path, "kept", compile=False).fit()
    lent = trainer(tmp_path, "lent", compile=False)
    for _ in lent.steps():
        weights = sum(parameter.nbytes for _, parameter in lent.engine.model.named_parameters())
        before = torch.cuda.memory_allocated()
        with lent.released():
            assert torch.cuda.memory_allocated() <= before - 3 * weights
    assert losses(tmp_path / "lent") == losses(tmp_path / "kept")


@pytest.mark.parametrize("length", [512, 200], ids=["one document a row", "packed"])
@pytest.mark.parametrize("policy", ["keep", "recompute"])
def test_the_tuned_gradient_is_that_of_transformers_in_fp32(tmp_path, length, policy, monkeypatch):
    monkeypatch.setattr(residual_norm, "MIN_WIDTH", 0)
    widths = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    model = tiny_model(tmp_path / "model", **SHAPE | widths | {"vocab_size": 4096, "initializer_range": 0.02})
    ids = torch.randint(3, 4096, (8, length))
    rows = [{"input_ids": row} for row in ids.tolist()]
    tuned = lamella.Trainer(model, rows, out=tmp_path / "run", steps=1, seq_len=512, policy=policy, quiet=True)
    found = {}
    tuned.on(
        events.GradientsReady, lambda _: found.update({n: p.grad for n, p in tuned.engine.model.named_parameters()})
    )
    record = tuned.fit()

    reference = transformers.AutoModelForCausalLM.from_pretrained(model).cuda()
    loss = reference(ids.cuda(), labels=ids.cuda()).loss
    loss.backward()
    assert record["loss"] == pytest.approx(loss.item(), rel=1e-3)
    gradients = decoder_mapper(tuned._job.provider.architecture.config).inverse()(found)
    for name, parameter in reference.named_parameters():
        assert (gradients[name].float() / record["weight"] - parameter.grad).norm() < 0.03 * parameter.grad.norm(), name


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_quantized_weights_train_as_on_a_cpu(family, tmp_path):
    chat_files(tmp_path, family=family, hidden_size=64, intermediate_size=128, **EXPERTS)
    for device in ("cpu", "cuda"):
        chat(tmp_path, tmp_path / device, **LORA, quantize="nf4", device=device, policy="recompute").fit()
    torch.testing.assert_close(trajectory(tmp_path / "cuda"), trajectory(tmp_path / "cpu"), rtol=0.05, atol=0)
