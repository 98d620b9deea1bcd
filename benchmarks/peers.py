"""The other trainers' steps, each set up as it runs fastest: bf16 throughout, fused AdamW, cuDNN attention first."""

import importlib.util
import sys
import tempfile
import types
from importlib import metadata
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from cases import VisionCase
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel

from lamella.models.vision.positions import grid_positions

_ATTENTION_ORDER = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


def training_step(peer, case, device, sharded=False):
    """A function from a batch to its loss and gradient norm, which also updates the weights."""
    with torch.device(device):
        build = _vision_language if isinstance(case, VisionCase) else _transformers
        build = {"torchtitan": _torchtitan, "unsloth": _unsloth}.get(peer.split("-")[0], build)
        model, loss_of = build(case, peer)
    if sharded:
        _shard(model)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, weight_decay=0.0, fused=True)

    def step(batch):
        loss = 0
        with sdpa_kernel(_ATTENTION_ORDER, set_priority=True):
            for microbatch in _microbatches(batch, case.microbatches):
                (share := loss_of(microbatch) / case.microbatches).backward()
                loss += share.detach()
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss, norm

    return step


def _microbatches(batch, count):
    if count == 1:
        return [batch]
    pairs = zip(batch["input_ids"].chunk(count), batch["targets"].chunk(count), strict=True)
    return [{"input_ids": ids, "targets": targets} for ids, targets in pairs]


def _shard(model):
    """As torchtitan does: a unit for each block, and gradients reduced in float32."""
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    for block in getattr(model, "model", model).layers.children():
        fully_shard(block, mp_policy=policy)
    fully_shard(model, mp_policy=policy)


def _tune_blocks(container, case, compiled):
    for index, (name, block) in enumerate(list(container.named_children())):
        if index < case.recomputed:
            block = checkpoint_wrapper(block, preserve_rng_state=False)
        if compiled:
            block.compile(dynamic=False)
        container.register_module(name, block)


def _transformers(case, peer):
    config = case.config()
    config.use_cache = False
    attention = "flex_attention" if peer == "flex-compiled" else _packed_attention() if case.documents else "sdpa"
    options = {"attn_implementation": attention}
    if any("experts" in name for name in config.to_dict()):
        options["experts_implementation"] = "grouped_mm"
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options).train()
    if peer == "liger":
        import liger_kernel.transformers as liger

        getattr(liger, f"apply_liger_kernel_to_{config.model_type}")(model=model)
    if peer != "transformers" and "linear_attention" in (getattr(config, "layer_types", None) or ()):
        _use_fla(sys.modules[type(model).__module__])
    body, head = model.model, model.lm_head
    if rank := case.options.get("lora_rank"):
        import peft

        adapters = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    _tune_blocks(body.layers, case, compiled=peer.endswith("compiled"))

    def loss_of(batch):
        ids, targets, more = batch["input_ids"], batch["targets"], {}
        if case.documents:
            ids, targets = ids.view(1, -1), targets.view(1, -1)
            more = {"position_ids": batch["positions"].view(1, -1), "starts": batch["starts"], "longest": case.length}
        if not peer.endswith("compiled"):
            return model(input_ids=ids, labels=targets, shift_labels=targets, **more).loss
        # Where the blocks are compiled, the compiler's own fusions beat Liger's, and only its loss is used.
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        hidden = body(input_ids=ids, **more)[0]
        return LigerFusedLinearCrossEntropyLoss()(head.weight, hidden.flatten(0, 1), targets.flatten())

    return model, loss_of


def _use_fla(modeling):
    """Under torch 2.11's compiler transformers takes itself to be exporting, and leaves FLA for its slow reference."""
    from fla.modules.convolution import causal_conv1d
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    @torch.compiler.disable
    def convolve(x, weight, bias, activation, **unused):
        return causal_conv1d(x.mT, weight, bias, activation=activation)[0].mT

    def delta_rule(q, k, v, g, beta, **unused):
        return chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)

    modeling.causal_conv1d_fn, modeling.torch_chunk_gated_delta_rule = convolve, delta_rule


def _packed_attention():
    """Padding-free attention on PyTorch's build of FlashAttention's variable-length kernel."""
    from torch.nn.attention.varlen import varlen_attn

    def attend(module, q, k, v, mask, *, starts, longest, **unused):
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        return varlen_attn(q, k, v, starts, starts, longest, longest, window_size=(-1, 0))[None], None

    transformers.AttentionInterface.register("packed", attend)
    return "packed"


def image_inputs(batch, device):
    """What a data loader's workers would have ready: the pixels, in pinned memory, and M-RoPE's positions."""
    images = batch.pop("images")
    pixels, grids = (torch.cat([each[name] for each in images.inputs]) for name in ("pixel_values", "image_grid_thw"))
    rotary = grid_positions(images, images.places, batch["positions"], merge=2).view(4, 1, -1)
    pixels = pixels.pin_memory() if device.type == "cuda" else pixels
    return {"pixels": pixels, "grids": grids.to(device), "rotary": rotary.to(device)}


def _vision_language(case, peer):
    """Padding-free, with variable-length attention in the tower too. `liger-compiled` compiles the blocks of both."""
    config = case.config()
    config.text_config.use_cache = False
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).train()
    tower, body, head = model.model.visual.requires_grad_(False), model.model.language_model, model.lm_head
    if peer != "transformers":
        body.config._attn_implementation, tower.config._attn_implementation = _packed_attention(), _patch_attention()
    if peer == "liger":
        import liger_kernel.transformers as liger

        liger.apply_liger_kernel_to_qwen3_vl(model=model)
    _tune_blocks(body.layers, case, compiled=peer.endswith("compiled"))
    for block in tower.blocks if peer.endswith("compiled") else ():
        block.compile(dynamic=True)

    def loss_of(batch):
        ids, targets = batch["input_ids"].view(1, -1), batch["targets"].view(1, -1)
        inputs = {"input_ids": ids, "position_ids": batch["rotary"], "starts": batch["starts"], "longest": case.length}
        inputs |= {"pixel_values": batch["pixels"].to(ids.device, non_blocking=True), "image_grid_thw": batch["grids"]}
        if not peer.endswith("compiled"):
            return model(**inputs, labels=targets, shift_labels=targets).loss
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        return LigerFusedLinearCrossEntropyLoss()(head.weight, model.model(**inputs)[0][0], targets[0])

    return model, loss_of


def _patch_attention():
    from torch.nn.attention.varlen import varlen_attn

    def attend(module, q, k, v, *, cu_seq_lens_q, max_length_q, **unused):
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        return varlen_attn(q.contiguous(), k, v, cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q), None

    # The tower takes its images in one call only if the name has "flash" in it.
    transformers.AttentionInterface.register("flash_patches", attend)
    return "flash_patches"


def _unsloth(case, peer):
    """LoRA, with its own recompute if the case recomputes. It reads weights only from a folder."""
    from unsloth import FastLanguageModel

    recompute, rank = bool(case.recomputed) and "unsloth", case.options["lora_rank"]
    with tempfile.TemporaryDirectory() as name:
        folder, _ = case.write(Path(name))
        transformers.AutoModelForCausalLM.from_config(case.config(), dtype=torch.bfloat16).save_pretrained(folder)
        with torch.device("cpu"):
            options = {"dtype": torch.bfloat16, "load_in_4bit": "quantize" in case.options}
            options |= {"max_seq_length": case.length, "use_gradient_checkpointing": recompute}
            model, _ = FastLanguageModel.from_pretrained(str(folder), **options)
            model = FastLanguageModel.get_peft_model(
                model, r=rank, lora_alpha=2 * rank, use_gradient_checkpointing=recompute
            )
    FastLanguageModel.for_training(model, use_gradient_checkpointing=bool(recompute))
    torch.cuda.reset_peak_memory_stats()  # Drawing the weights is not its work.

    def loss_of(batch):
        with torch.autocast("cuda", torch.bfloat16):
            return model(input_ids=batch["input_ids"], labels=batch["input_ids"]).loss

    return model, loss_of


def _torchtitan_0_2(shape, length):
    text = sys.modules.setdefault("torchtitan.hf_datasets.text_datasets", types.ModuleType("text_datasets"))
    text.build_text_validation_dataloader = None
    from torchtitan.models.llama3.model.model import Transformer, TransformerModelArgs

    arguments = TransformerModelArgs(
        dim=shape["hidden_size"],
        n_layers=shape["num_hidden_layers"],
        n_heads=shape["num_attention_heads"],
        n_kv_heads=shape["num_key_value_heads"],
        vocab_size=shape["vocab_size"],
        # It takes the width of the MLP as a rule for rounding up.
        ffn_dim_multiplier=0.1,
        multiple_of=shape["intermediate_size"],
        max_seq_len=length,
    )
    model = Transformer(arguments)
    if shape["tie_word_embeddings"]:
        model.output.weight = model.tok_embeddings.weight
    return model


def _torchtitan_0_3(shape, length):
    """With fused QKV. Its recipes use FlexAttention, but where a row is one document cuDNN's is faster."""
    from torchtitan.models.common import ComplexRoPE, Embedding, Linear, RMSNorm, config_utils
    from torchtitan.models.common.attention import ScaledDotProductAttention
    from torchtitan.models.llama3.model import Llama3Model, Llama3TransformerBlock

    width, vocabulary = shape["hidden_size"], shape["vocab_size"]
    norm = RMSNorm.Config(normalized_shape=width)
    attention = config_utils.make_gqa_config(
        dim=width,
        n_heads=shape["num_attention_heads"],
        n_kv_heads=shape["num_key_value_heads"],
        wqkv_param_init={},
        wo_param_init={},
        inner_attention=ScaledDotProductAttention.Config(),
        rope=ComplexRoPE.Config(dim=shape["head_dim"], max_seq_len=length, theta=500_000),
        fuse_qkv=True,
    )
    mlp = config_utils.make_ffn_config(
        dim=width, hidden_dim=shape["intermediate_size"], w1_param_init={}, w2w3_param_init={}
    )
    block = Llama3TransformerBlock.Config(attention_norm=norm, ffn_norm=norm, attention=attention, feed_forward=mlp)
    return Llama3Model.Config(
        dim=width,
        vocab_size=vocabulary,
        enable_weight_tying=shape["tie_word_embeddings"],
        tok_embeddings=Embedding.Config(num_embeddings=vocabulary, embedding_dim=width),
        layers=[block] * shape["num_hidden_layers"],
        norm=norm,
        lm_head=Linear.Config(in_features=width, out_features=vocabulary),
    ).build()


def _torchtitan(case, peer):
    """Release 0.2 or 0.3, whichever is installed. 0.4's model does not import on PyTorch 2.11."""
    # Only the model's own files are needed. Its package imports the whole trainer, and 0.3's needs a newer PyTorch.
    root = importlib.util.find_spec("torchtitan").submodule_search_locations[0]
    bare = sys.modules.setdefault("torchtitan.models.llama3", types.ModuleType("torchtitan.models.llama3"))
    bare.__path__ = [f"{root}/models/llama3"]
    build = _torchtitan_0_2 if metadata.version("torchtitan").startswith("0.2.") else _torchtitan_0_3
    torch.set_default_dtype(torch.bfloat16)
    model = build(case.shape, case.length)
    torch.set_default_dtype(torch.float32)
    for parameter in model.parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=0.02)
    if peer == "torchtitan-float8":
        from torchao.float8 import convert_to_float8_training

        # Its default recipe, one scale for each tensor, is its fastest.
        convert_to_float8_training(model.layers)
    _tune_blocks(model.layers, case, compiled=True)
    return model, lambda batch: _cross_entropy(model(batch["input_ids"]), batch["targets"])


@torch.compile(dynamic=False)
def _cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
