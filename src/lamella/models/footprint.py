"""The decoder's memory and work, counted from its config. It follows what the layers and kernels save."""

import torch

from lamella.backward.footprint import Footprint, ModelFootprint
from lamella.backward.policy import Mode
from lamella.kernels.loss import default_chunk_tokens
from lamella.models.config import DecoderConfig
from lamella.models.decoder import Decoder
from lamella.models.heads import LanguageHead

# The PyTorch references that a CPU runs keep the steps in between, which the kernels do not.
_REFERENCE_FACTOR = 1.5


def decoder_footprint(model: Decoder, length: int, on_gpu: bool) -> ModelFootprint:
    config, dtype = model.config, model.norm.weight.dtype
    row = length * dtype.itemsize
    blocks = [_block(config, index, length, row, on_gpu) for index in range(config.layers)]
    # The final norm's input and output, the targets' share of the latter, and their gradients.
    kept = dict.fromkeys(blocks[0].kept, 2 * config.hidden_size * row)
    weight = model.head.weight if isinstance(model.head, LanguageHead) else torch.empty(0)
    return ModelFootprint(
        blocks,
        Footprint(kept, 3 * config.hidden_size * row, flops=2 * weight.numel() * length),
        loss_bytes=weight.numel() * torch.float32.itemsize * weight.requires_grad,
        logit_bytes=len(weight) * dtype.itemsize * (1 if on_gpu else 2),
        chunk_tokens=default_chunk_tokens(config.vocab_size, dtype, not on_gpu),
        tileable=[f"blocks.{name}.mlp" for name in model.blocks if not config.experts_of(int(name))],
        tokens=length,
    )


def _block(config: DecoderConfig, index: int, length: int, row: int, on_gpu: bool) -> Footprint:
    """Widths are in elements a token, and `row` turns them into bytes."""
    hidden, mlp = config.hidden_size, config.intermediate_size
    queries = config.heads * config.head_dim
    qkv = queries + 2 * config.kv_heads * config.head_dim
    # Each half of a block keeps its input before and after the norm.
    attention_kept = 2 * hidden + qkv * (2 if config.qk_norm else 1) + queries
    mlp_kept, mlp_working = 3 * mlp, 2 * mlp
    scale = row * (1 if on_gpu else _REFERENCE_FACTOR)
    kept: dict[Mode, float] = {
        "keep": (attention_kept + 2 * hidden + mlp_kept) * scale,
        "selective": (2 * hidden + qkv + queries + 2 * mlp) * row,
        "recompute": hidden * row,
    }
    context = length / 2
    if config.window and index not in config.unwindowed_layers:
        context = min(context, config.window)
    flops = length * (2 * hidden * (qkv + queries + 3 * mlp) + 4 * queries * context)
    return Footprint(kept, (mlp_working + 2 * hidden) * scale, flops, (mlp_kept + mlp_working) * scale)
