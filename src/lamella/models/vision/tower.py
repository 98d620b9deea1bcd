"""Runs transformers' vision tower, a bounded group of images at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from lamella import kernels
from lamella.models.vision.families import FAMILIES, patches_per_token
from lamella.models.vision.inputs import Images
from lamella.residency import send

GROUP_PATCHES = 16_384
"""Enough to keep a GPU busy. A larger image is a group of its own."""


def _attend(module: Any, hidden: Tensor, cu_seqlens: Tensor, position_embeddings: Any, **unused: Any) -> Tensor:
    """Qwen's own code loops over the images, and its RoPE in float32 takes as long as the layer's matmuls."""
    qkv = module.qkv(hidden).view(1, len(hidden), 3, module.num_heads, -1).transpose(2, 3)
    q, k, v = kernels.split_rope(qkv, *(table[None, :, : qkv.shape[4] // 2] for table in position_embeddings))
    # The kernel only looks for the zeros, at which an image begins.
    positions = q.new_ones(len(hidden), dtype=torch.int64).index_fill_(0, cu_seqlens[:-1].long(), 0)
    return module.proj(kernels.attention(q, k, v, positions[None], causal=False).reshape(hidden.shape))


def _embed_patches(module: Any, patches: Tensor) -> Tensor:
    """Qwen's 3D convolution covers each patch once, so it is a matmul."""
    return F.linear(patches, module.proj.weight.flatten(1), module.proj.bias)


def prepare_tower(base: Any) -> None:
    """`base` is transformers' base model. A layer that trains keeps only its input, and is recomputed."""
    family = FAMILIES[base.config.model_type]
    tower = base.get_submodule(family.tower)
    if family.has_grid_positions:
        tower.patch_embed.forward = partial(_embed_patches, tower.patch_embed)
        for block in tower.blocks:
            block.attn.forward = partial(_attend, block.attn)
    for layer in tower.modules():
        if isinstance(layer, GradientCheckpointingLayer) and any(each.requires_grad for each in layer.parameters()):
            layer.gradient_checkpointing = True
            layer._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)


def image_features(base: Any, images: Images, device: torch.device) -> list[Tensor]:
    """`[features, hidden]` for the embedding and then, with Qwen3-VL's deep stack, for each of the first blocks."""
    # The towers wait for the device, so all copies are issued first.
    sent = [{name: send(value, device) for name, value in inputs.items()} for inputs in images.inputs]
    results = []
    for group in _groups(base.config, images):
        inputs = {name: torch.cat([sent[index][name] for index in group]) for name in sent[group[0]]}
        output = base.get_image_features(**inputs, return_dict=True)
        results.append([*map(_joined, [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())])])
        del output  # Pixtral's holds the states of all layers.
    return [torch.cat(level) for level in zip(*results, strict=True)]


def _joined(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Whether features come split by image depends on the family and on the version of transformers."""
    return features.flatten(0, -2) if isinstance(features, Tensor) else torch.cat(list(features))


def _groups(config: Any, images: Images) -> Iterator[list[int]]:
    """Runs of images whose inputs can be concatenated."""
    most = 0 if FAMILIES[config.model_type].masks_patches else GROUP_PATCHES // patches_per_token(config)
    shapes = [[value.shape[1:] for value in inputs.values()] for inputs in images.inputs]
    group: list[int] = []
    for index, size in enumerate(images.sizes):
        if group and (shapes[index] != shapes[group[0]] or size + sum(images.sizes[at] for at in group) > most):
            yield group
            group = []
        group.append(index)
    yield from [group] if group else []
