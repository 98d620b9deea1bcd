import pytest
import torch

import lamella
from lamella.loop import events
from tests.support.tiny import chat_rows, read_jsonl, tiny_model

pytestmark = pytest.mark.gpu

SHAPE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "tie_word_embeddings": True}


def trainer(folder, name, **options):
    model = folder / "model" if (folder / "model").exists() else tiny_model(folder / "model", **SHAPE)
    options = {"steps": 6, "lr": 1e-3, "batch_size": 4, "micro_batch_size": 2, "quiet": True} | options
    return lamella.Trainer(model, chat_rows(200), out=folder / name, **options)


def losses(folder):
    return [record["loss"] for record in read_jsonl(folder / "metrics.jsonl")]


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


def test_releasing_the_gpu_frees_it_and_changes_nothing(tmp_path):
    trainer(tmp_path, "kept", compile=False).fit()
    lent = trainer(tmp_path, "lent", compile=False)
    for _ in lent.steps():
        weights = sum(parameter.nbytes for _, parameter in lent.engine.model.named_parameters())
        before = torch.cuda.memory_allocated()
        with lent.released():
            assert torch.cuda.memory_allocated() <= before - 3 * weights
    assert losses(tmp_path / "lent") == losses(tmp_path / "kept")
