"""The model shapes and batches that training is measured on."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import transformers
from tokenizers import Tokenizer, models


def _shape(family, vocab, hidden, intermediate, layers, heads, kv_heads, head_dim, tied, **more):
    return {
        "model_type": family,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 131_072,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
        "rms_norm_eps": 1e-5,
        **more,
    }


SMOLLM2_135M = _shape("llama", 49_152, 576, 1536, 30, 9, 3, 64, True)
LLAMA_1B = _shape("llama", 128_256, 2048, 8192, 16, 32, 8, 64, True)
LLAMA_8B = _shape("llama", 128_256, 4096, 14_336, 32, 32, 8, 128, False)
QWEN3_14B = _shape("qwen3", 151_936, 5120, 17_408, 40, 40, 8, 128, False)
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
QWEN3_MOE_8_LAYERS = _shape("qwen3_moe", 151_936, 2048, 6144, 8, 32, 4, 128, False, **_EXPERTS)


@dataclass(frozen=True)
class Case:
    shape: dict
    rows: int
    length: int
    peers: tuple[str, ...] = ()
    """The peers that have been the fastest, which run by default."""
    peers_of: str | None = None
    """Another case whose peers, if it runs too, are this one's too."""
    options: dict = field(default_factory=dict)
    """For our Trainer, beyond its defaults."""
    recomputed: int = 0
    """The blocks that the peers recompute. One that runs out of memory tries again with one more."""
    documents: tuple[int, int] | None = None
    """The range of the documents' lengths. Without it each row is one document."""
    # A card takes about a second to settle at its power limit, and is faster until then.
    warm_steps: int = 6
    timed_steps: int = 12

    @property
    def recomputes_all(self):
        return self.recomputed >= self.shape["num_hidden_layers"]

    def shrunk(self):
        """The same blocks and batch, so the same compiled code, in a model that is quick to build."""
        shape = self.shape | {"num_hidden_layers": 2}
        return replace(self, shape=shape, recomputed=min(self.recomputed, 1), warm_steps=1, timed_steps=1)

    def config(self):
        return transformers.AutoConfig.for_model(**self.shape)

    def write(self, folder: Path):
        """A model folder without weights, and random tokens in a JSONL file."""
        self.config().save_pretrained(folder / "model")
        vocabulary = Tokenizer(models.WordLevel({"<end>": 0}, unk_token="<end>"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="<end>")
        tokenizer.save_pretrained(folder / "model")
        generator = np.random.default_rng(0)
        left = self.rows * self.length * (self.warm_steps + self.timed_steps + 2)
        with (folder / "data.jsonl").open("w") as file:
            while left > 0:
                length = int(np.exp(generator.uniform(*np.log(self.documents)))) if self.documents else self.length
                ids = generator.integers(self.shape["vocab_size"], size=length).tolist()
                prompt = length // 4 if self.documents else 0
                print(json.dumps({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}), file=file)
                left -= length
        return folder / "model", folder / "data.jsonl"


CASES = {
    "135m": Case(SMOLLM2_135M, 16, 2048, ("liger-compiled", "torchtitan"), warm_steps=12, timed_steps=25),
    "1b": Case(LLAMA_1B, 8, 2048, ("liger-compiled", "torchtitan")),
    "sft": Case(LLAMA_1B, 4, 4096, ("liger", "liger-compiled"), documents=(50, 4000)),
    "8b-lora": Case(LLAMA_8B, 2, 2048, ("liger-compiled",), options={"lora_rank": 16}),
    "moe": Case(QWEN3_MOE_8_LAYERS, 4, 4096, ("liger-compiled",)),
    "8b-fp8": Case(
        LLAMA_8B, 1, 8192, ("torchtitan-float8",), peers_of="8b", options={"fp8": True}, warm_steps=3, timed_steps=5
    ),
    "8b": Case(LLAMA_8B, 1, 8192, ("torchtitan",), recomputed=6, warm_steps=3, timed_steps=5),
    "8b-131k": Case(LLAMA_8B, 1, 131_072, warm_steps=1, timed_steps=1),
    "14b": Case(QWEN3_14B, 1, 4096, warm_steps=1, timed_steps=2),
    # A rehearsal that runs on a CPU.
    "tiny": Case(_shape("llama", 256, 64, 128, 3, 4, 2, 16, True), 2, 32, ("transformers",), recomputed=1),
}
