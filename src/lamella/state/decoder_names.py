"""Where a Hugging Face folder keeps each of the decoder's weights."""

from collections.abc import Iterator
from typing import Literal

from lamella.models import DecoderConfig
from lamella.state.mappers import Mapper, concatenate, drop, rename

_HEADS = {"language": "lm_head.weight", "score": "score.weight"}
_EMBEDDING = "model.embed_tokens.weight"


def decoder_mapper(config: DecoderConfig, head: Literal["language", "score"] | None = "language") -> Mapper:
    """Hugging Face names to those of a `Decoder` with the given head. Any other stored head is left unread."""
    tied = config.tied and head == "language"
    parts = [rename(_EMBEDDING, "embed.weight"), rename("model.norm.weight", "norm.weight")]
    for index in range(config.layers):
        parts += _block(config, f"model.layers.{index}", f"blocks.{index}")
    body = Mapper(*parts)

    # A model saved without its head has no "model." before its names, and a tied one may hold either name or both.
    spellings = {name: [name.removeprefix("model.")] for name in body.sources(sorted(body.targets()))}
    if tied:
        spellings[_EMBEDDING].append(_HEADS["language"])
    unread = [name for kind, name in _HEADS.items() if kind != head]
    # Old releases of transformers stored RoPE's frequencies, which follow from the config.
    unread += [f"model.layers.{index}.self_attn.rotary_emb.inv_freq" for index in range(config.layers)]
    stored = Mapper(*(rename(name, name, also=others) for name, others in spellings.items()), *map(drop, unread))
    return stored.then(body if head is None or tied else Mapper(body, rename(_HEADS[head], "head.weight")))


def _kinds(bias: bool) -> tuple[str, ...]:
    return ("weight", "bias") if bias else ("weight",)


def _block(config: DecoderConfig, theirs: str, ours: str) -> Iterator[Mapper]:
    norms = {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}
    if config.qk_norm:
        norms |= {"self_attn.q_norm": "attention.q_norm", "self_attn.k_norm": "attention.k_norm"}
    for source, target in norms.items():
        yield rename(f"{theirs}.{source}.weight", f"{ours}.{target}.weight")
    for kind in _kinds(config.qkv_bias):
        yield concatenate(
            [f"{theirs}.self_attn.{part}_proj.{kind}" for part in "qkv"],
            f"{ours}.attention.qkv.{kind}",
            ratio=(config.heads // config.kv_heads, 1, 1),
            groups=config.kv_heads,
        )
    for kind in _kinds(config.out_bias):
        yield rename(f"{theirs}.self_attn.o_proj.{kind}", f"{ours}.attention.out.{kind}")
    yield from _gated_mlp(f"{theirs}.mlp", f"{ours}.mlp", config.intermediate_size, config.mlp_bias)


def _gated_mlp(theirs: str, ours: str, width: int, bias: bool = False) -> Iterator[Mapper]:
    for kind in _kinds(bias):
        gate, up, down = (f"{theirs}.{part}_proj.{kind}" for part in ("gate", "up", "down"))
        yield concatenate([gate, up], f"{ours}.gate_up.{kind}", groups=width)
        yield rename(down, f"{ours}.down.{kind}")
