"""The model shapes and batches that training is measured on."""

import copy
import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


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
LLAMA_70B = _shape("llama", 128_256, 8192, 28_672, 80, 64, 8, 128, False)
QWEN3_14B = _shape("qwen3", 151_936, 5120, 17_408, 40, 40, 8, 128, False)
QWEN3_32B = _shape("qwen3", 151_936, 5120, 25_600, 64, 64, 8, 128, False)
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
QWEN3_MOE_8_LAYERS = _shape("qwen3_moe", 151_936, 2048, 6144, 8, 32, 4, 128, False, **_EXPERTS)


def _family(family, vocab, hidden, intermediate, layer_types, heads, kv_heads, head_dim, tied, **more):
    """With the family's own RoPE, and the kind of each layer."""
    shape = _shape(family, vocab, hidden, intermediate, len(layer_types), heads, kv_heads, head_dim, tied, **more)
    return {key: value for key, value in shape.items() if key != "rope_parameters"} | {"layer_types": layer_types}


_SLIDING, _LINEAR, _FULL = ["sliding_attention"], ["linear_attention"], ["full_attention"]
GEMMA3_1B = _family("gemma3_text", 262_144, 1152, 6912, ((_SLIDING * 5 + _FULL) * 5)[:26], 4, 1, 256, True)
GEMMA3_1B["sliding_window"] = 512
GEMMA4_E2B_15_LAYERS = _family("gemma4_text", 262_144, 1536, 6144, (_SLIDING * 4 + _FULL) * 3, 8, 1, 256, True)
GEMMA4_E2B_15_LAYERS |= {"global_head_dim": 512, "sliding_window": 512, "final_logit_softcapping": 30.0}
GEMMA4_E2B_15_LAYERS |= {"hidden_size_per_layer_input": 256, "num_kv_shared_layers": 5, "use_double_wide_mlp": True}
QWEN3_5_2B = _family("qwen3_5_text", 248_320, 2048, 6144, (_LINEAR * 3 + _FULL) * 6, 8, 2, 256, True)
QWEN3_5_2B["linear_num_value_heads"] = 16
GPT_OSS_4_LAYERS = _family("gpt_oss", 201_088, 2880, 2880, (_SLIDING + _FULL) * 2, 64, 8, 64, False)
GPT_OSS_4_LAYERS["num_local_experts"] = 32
GPT_OSS_20B = GPT_OSS_4_LAYERS | {"num_hidden_layers": 24, "layer_types": (_SLIDING + _FULL) * 12}
GPT_OSS_20B["quantization_config"] = {"quant_method": "mxfp4"}
# Its defaults are GLM-4.7-Flash: latent attention, then one dense layer and 64 experts in the others.
GLM_4_7_FLASH_8_LAYERS = {"model_type": "glm4_moe_lite", "vocab_size": 154_880, "num_hidden_layers": 8}

QWEN3_VL_2B = _shape("qwen3_vl_text", 151_936, 2048, 6144, 28, 16, 8, 128, True)
QWEN3_VL_2B["rope_parameters"] |= {"mrope_section": [24, 20, 20]}
QWEN3_VL_2B_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
QWEN3_VL_2B_TOWER["deepstack_visual_indexes"] = [5, 11, 17]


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
    """For our Trainer, beyond its defaults. With `memory`, our allocator is really capped at that size."""
    recomputed: int = 0
    """The blocks that the peers recompute. One that runs out of memory tries again with one more."""
    microbatches: int = 1
    """The passes in which the peers take a batch. Our plan chooses its own."""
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
        if kinds := list(dict.fromkeys(shape.get("layer_types", ()))):
            shares = bool(shape.get("num_kv_shared_layers"))
            shape |= {"layer_types": kinds * (1 + shares), "num_hidden_layers": len(kinds) * (1 + shares)}
            shape |= {"num_kv_shared_layers": len(kinds)} if shares else {}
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


class Mxfp4Case(Case):
    """Its folder has random weights as gpt-oss is published. Drawn as floats, a block would not fit beside the rest."""

    def write(self, folder: Path):
        model, data = super().write(folder)
        with torch.device("meta"):
            empty = transformers.AutoModelForCausalLM.from_config(self.config()).state_dict()
        noise = torch.randn(2**20, dtype=torch.bfloat16) / 50
        codes = torch.randint(256, (2**20,), dtype=torch.uint8)
        files = {}
        for index, (name, like) in enumerate(empty.items()):
            if name.endswith("_proj"):
                blocks = len(like), like.shape[2], like.shape[1] // 32
                tensors = {f"{name}_blocks": _filled((*blocks, 16), codes)}
                tensors[f"{name}_scales"] = torch.full(blocks, 120, dtype=torch.uint8)  # 2 ** -7
            else:
                tensors = {name: _filled(like.shape, noise) + ("norm" in name)}
            save_file(tensors, model / f"model-{index}.safetensors")
            files |= dict.fromkeys(tensors, f"model-{index}.safetensors")
        (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        return model, data


def _filled(shape, pattern):
    size = math.prod(shape)
    return pattern.repeat(size // len(pattern) + 1)[:size].view(shape)


_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_VISION_TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_VISION_TOKENS |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}


@dataclass(frozen=True, kw_only=True)
class VisionCase(Case):
    """Qwen3-VL with a frozen tower. A conversation has a JPEG of its own, and `documents` tokens of text."""

    tower: dict
    images: tuple[tuple[int, int], ...]
    """The widths and heights that occur."""

    def shrunk(self):
        tower = self.tower | {"depth": 2, "deepstack_visual_indexes": [0]}
        return replace(super().shrunk(), tower=tower)

    def config(self):
        return transformers.Qwen3VLConfig(
            text_config=copy.deepcopy(self.shape),
            vision_config=self.tower | {"out_hidden_size": self.shape["hidden_size"]},
            tie_word_embeddings=self.shape["tie_word_embeddings"],
            **{f"{name}_token_id": 256 + at for at, name in enumerate(_VISION_TOKENS)},
        )

    def processor(self):
        """A token is a byte."""
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        vocabulary = Tokenizer(models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
        vocabulary.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        vocabulary.decoder = decoders.ByteLevel()
        vocabulary.add_special_tokens([*_VISION_TOKENS.values(), "<|im_start|>", "<|im_end|>"])
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="<|im_end|>")
        images = transformers.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 2**10, "longest_edge": 2**24})
        return transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(), _CHAT_TEMPLATE)

    def write(self, folder: Path):
        from PIL import Image

        self.config().save_pretrained(folder / "model")
        self.processor().save_pretrained(folder / "model")
        generator = np.random.default_rng(0)
        left = self.rows * self.length * (self.warm_steps + self.timed_steps + 2)
        with (folder / "data.jsonl").open("w") as file:
            while left > 0:
                width, height = self.images[generator.integers(len(self.images))]
                # Enlarged noise compresses about as a photograph does.
                noise = generator.integers(256, size=(height // 8, width // 8, 3), dtype=np.uint8)
                Image.fromarray(noise).resize((width, height)).save(folder / f"{left}.jpg", quality=90)
                length = int(np.exp(generator.uniform(*np.log(self.documents))))
                text = generator.integers(97, 123, size=length, dtype=np.uint8).tobytes().decode()
                row = {"question": text[: length // 4], "answer": text[length // 4 :], "images": [f"{left}.jpg"]}
                print(json.dumps(row), file=file)
                left -= length + width * height // 32**2
        return folder / "model", folder / "data.jsonl"


_QLORA = {"lora_rank": 16, "quantize": "nf4"}
CASES = {
    "135m": Case(SMOLLM2_135M, 16, 2048, ("liger-compiled", "torchtitan"), warm_steps=12, timed_steps=25),
    "1b": Case(LLAMA_1B, 8, 2048, ("liger-compiled", "torchtitan")),
    "sft": Case(LLAMA_1B, 4, 4096, ("liger", "liger-compiled"), documents=(50, 4000)),
    "8b-lora": Case(LLAMA_8B, 2, 2048, ("liger-compiled", "unsloth"), options={"lora_rank": 16}),
    "8b-qlora": Case(LLAMA_8B, 2, 2048, ("unsloth",), options=_QLORA | {"memory": "7GiB"}, recomputed=32),
    "8b-qlora-80gib": Case(LLAMA_8B, 2, 2048, options=_QLORA),
    "8b-qlora-64k": Case(LLAMA_8B, 1, 65_536, options=_QLORA | {"memory": "22GiB"}, warm_steps=1, timed_steps=1),
    "70b-qlora": Case(LLAMA_70B, 1, 2048, options=_QLORA | {"memory": "44GiB"}, warm_steps=2, timed_steps=3),
    "gpt-oss-mxfp4": Mxfp4Case(
        GPT_OSS_20B,
        1,
        2048,
        options={"lora_rank": 16, "memory": "14GiB"},
        warm_steps=2,
        timed_steps=3,
    ),
    "moe": Case(QWEN3_MOE_8_LAYERS, 4, 4096, ("liger-compiled",)),
    "gemma3": Case(GEMMA3_1B, 4, 4096, ("liger-compiled", "flex-compiled")),
    "gemma4": Case(GEMMA4_E2B_15_LAYERS, 4, 4096, warm_steps=3, timed_steps=5),
    "qwen3.5": Case(QWEN3_5_2B, 4, 4096, ("liger-compiled",), warm_steps=4, timed_steps=6),
    "gpt-oss": Case(GPT_OSS_4_LAYERS, 4, 4096, ("flex-compiled",), warm_steps=4, timed_steps=8),
    "mla": Case(GLM_4_7_FLASH_8_LAYERS, 4, 4096, ("liger-compiled",), warm_steps=4, timed_steps=8),
    "moe-fp8": Case(QWEN3_MOE_8_LAYERS, 4, 4096, peers_of="moe", options={"fp8": True}),
    "gpt-oss-fp8": Case(
        GPT_OSS_4_LAYERS, 4, 4096, peers_of="gpt-oss", options={"fp8": True}, warm_steps=4, timed_steps=8
    ),
    "vlm": VisionCase(
        QWEN3_VL_2B,
        4,
        4096,
        ("liger", "liger-compiled"),
        documents=(100, 1000),
        warm_steps=4,
        timed_steps=8,
        tower=QWEN3_VL_2B_TOWER,
        images=((640, 480), (480, 640), (640, 427), (512, 512), (800, 600), (1024, 768)),
    ),
    "8b-fp8": Case(
        LLAMA_8B, 1, 8192, ("torchtitan-float8",), peers_of="8b", options={"fp8": True}, warm_steps=3, timed_steps=5
    ),
    "8b": Case(LLAMA_8B, 1, 8192, ("torchtitan",), recomputed=6, warm_steps=3, timed_steps=5),
    "8b-8x": Case(LLAMA_8B, 8, 8192, ("torchtitan",), recomputed=24, microbatches=8, warm_steps=1, timed_steps=2),
    "8b-131k": Case(LLAMA_8B, 1, 131_072, warm_steps=1, timed_steps=1),
    "8b-24gib": Case(LLAMA_8B, 8, 2048, options={"memory": "22GiB"}, warm_steps=1, timed_steps=2),
    "14b-int8": Case(QWEN3_14B, 1, 4096, options={"state_dtype": "int8"}, warm_steps=1, timed_steps=2),
    "14b": Case(QWEN3_14B, 1, 4096, warm_steps=1, timed_steps=2),
    "32b": Case(
        QWEN3_32B, 1, 4096, options={"state_dtype": "int8", "host_memory": "128GiB"}, warm_steps=1, timed_steps=1
    ),
    # Rehearsals that run on a CPU.
    "vlm-tiny": VisionCase(
        _shape("qwen3_vl_text", 320, 64, 128, 3, 4, 2, 16, True),
        2,
        128,
        ("transformers",),
        documents=(8, 32),
        warm_steps=2,
        timed_steps=2,
        tower={"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "deepstack_visual_indexes": [0]},
        images=((64, 96), (128, 64)),
    ),
    "tiny": Case(_shape("llama", 256, 64, 128, 3, 4, 2, 16, True), 2, 32, ("transformers",), recomputed=1),
}
