"""The quickest way to run a step that fits in memory: the microbatch size, each block's policy, tiling and offload."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any

import torch
from torch import nn

from lamella.backward import Policy
from lamella.backward.footprint import Footprint, ModelFootprint, trace_footprint
from lamella.backward.recompute.tiling import tile
from lamella.backward.streaming import can_stream
from lamella.errors import UserError, first_line
from lamella.models.description import describe_model
from lamella.models.inputs import Inputs
from lamella.models.parts.base import Part
from lamella.models.parts.head import LanguageHead, language_head, with_whole_logits
from lamella.options import ModelConfig, UpdateConfig
from lamella.parallel import Layout, Plan
from lamella.parallel.pipeline.schedules import find_schedule
from lamella.planner.costs import RankCosts, Workload, count_parameters
from lamella.planner.frozen import count_dequantizing, idle_embeddings
from lamella.planner.hardware import Hardware, host_memory_for
from lamella.pretrained.providers import ModelProvider

# From the quickest to the leanest.
_LADDER = (Policy("keep"), Policy("selective"), Policy("recompute"), Policy("recompute", offload=True))
_TILE_TOKENS = 8192
_LEAST_OFFLOAD = 0.01
_STREAMING_CHOICES = 16
_OFFLOADING_OPTIMIZERS = ("adamw", "adam", "sgd")


@dataclass(frozen=True)
class MemoryPlan:
    fits: bool
    micro_batch_size: int
    microbatches: int
    policies: list[Policy]
    """One for each block of the whole model."""
    tile_tokens: int | None
    loss_chunk_tokens: int | None
    offload_optimizer: bool
    breakdown: dict[str, int]
    """Where the device's bytes are at the fullest moment."""
    host_bytes: int
    budget_bytes: int
    seconds: float
    """The cost model's time for a step."""
    offloaded_share: float = 0
    """How much of the optimizer's state is in host memory."""
    streamed_blocks: Sequence[int] = ()
    """The positions of the blocks whose weights and gradients are in host memory."""
    embedding_on_host: bool = False
    model: str = ""
    """How many of its parameters train, and which of its parts are fast."""
    slots: int = 0
    """How many sequences are sampled at once, for a task that samples."""
    cache_bytes: int = 0
    """What that takes. It is freed before the step's gradients are made."""

    @property
    def peak_bytes(self) -> int:
        return sum(self.breakdown.values())

    @contextmanager
    def recomputing_mlps(self, blocks: Sequence[nn.Module]) -> Iterator[None]:
        """Meanwhile the part that ends a recomputed block is told so. A tiled one keeps only its input already."""
        with ExitStack() as stack:
            for block, policy in zip(blocks, self.policies, strict=True):
                for last in list(block.children())[-1:]:
                    if isinstance(last, Part) and policy.mode == "recompute" and not self.tile_tokens:
                        stack.enter_context(last.recomputing())
            yield

    def prepare(self, model: nn.Module, footprint: ModelFootprint) -> None:
        """Cut the model's MLPs and its loss along the sequence, as planned."""
        if self.tile_tokens:
            for name in footprint.tileable:
                tile(model.get_submodule(name), self.tile_tokens)
        self.chunk_loss(model)

    def chunk_loss(self, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, LanguageHead):
                module.chunk_tokens = self.loss_chunk_tokens

    def summary(self) -> str:
        return f"Plan: {self.choices()}; {gib(self.peak_bytes)} of {gib(self.budget_bytes)}."

    def choices(self) -> str:
        parts = [f"microbatches of {self.micro_batch_size} ({self.microbatches} a step)"]
        parts += [f"policy {policy} in {count} blocks" for policy, count in Counter(map(str, self.policies)).items()]
        parts += [f"MLPs in tiles of {self.tile_tokens:,} tokens"] if self.tile_tokens else []
        parts += [f"{len(self.streamed_blocks)} blocks streamed from host memory"] * bool(self.streamed_blocks)
        parts += ["the embedding in host memory"] * self.embedding_on_host
        parts += [f"a KV cache for {self.slots:,} sequences ({gib(self.cache_bytes)})"] * bool(self.slots)
        some = f"{self.offloaded_share:.0%} of the " * (0 < self.offloaded_share < 1)
        parts += [f"{some}moments in host memory"] * self.offload_optimizer
        return ", ".join(parts)


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def describe_work(
    config: ModelConfig,
    provider: ModelProvider,
    model: nn.Module,
    plan: Plan,
    blocks: Sequence[str],
    row: Inputs,
    on_gpu: bool,
) -> Workload:
    """`row` is the model's inputs for one row of the greatest length."""
    inside = {parameter for name in blocks for parameter in model.get_submodule(name).parameters()}
    footprint = provider.footprint(model, row, on_gpu) or _traced(model, blocks, row)
    if footprint.logit_bytes and row.kwargs.get("targets") is None and (head := language_head(model)):
        footprint = with_whole_logits(footprint, head)
    row_lengths: Counter[int] = Counter()
    for parameter in model.parameters():
        row_lengths[parameter.shape[-1] if parameter.ndim > 1 else 1] += parameter.numel() * parameter.requires_grad
    dtype = next((p.dtype for p in model.parameters() if p.requires_grad), torch.float32)

    def quantized() -> Workload | None:
        if (other := provider._quantized()) is None:
            return None
        return describe_work(config, *other, plan, blocks, row, on_gpu)

    return Workload(
        footprint=footprint,
        parameters=count_parameters(model, plan, blocks),
        largest_outside=max((p.nbytes for p in model.parameters() if p.requires_grad and p not in inside), default=0),
        itemsize=next((parameter.itemsize for parameter in model.parameters()), 4),
        batch_size=config.batch_size,
        schedule=find_schedule(config.pipeline_schedule),
        update=config if isinstance(config, UpdateConfig) else None,
        dtype=str(dtype).removeprefix("torch."),
        row_lengths=row_lengths,
        streamable=can_stream(model, blocks),
        dequantizing=count_dequantizing(model),
        idle_embeddings=sum(each.weight.nbytes for each in idle_embeddings(model, blocks)),
        quantized=quantized,
        description=describe_model(model, map(model.get_submodule, blocks)),
    )


def _traced(model: nn.Module, blocks: Sequence[str], row: Inputs) -> ModelFootprint:
    try:
        return trace_footprint(model, blocks, row.args, row.kwargs)
    except Exception as error:  # Any model may fail in its own way. A poor plan costs memory, but changes no result.
        reason = first_line(error)
        hooked = any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
        warnings.warn(
            f"The model cannot be traced without data{' and its hooks' * hooked} ({reason}), so the plan counts no "
            "activations. If memory runs out, set --micro-batch-size or --policy.",
            stacklevel=1,
        )
        nothing = Footprint({"keep": 0, "selective": 0, "recompute": 0}, 0, 0)
        return ModelFootprint([nothing] * len(blocks), nothing)


def best_plan(work: Workload, layout: Layout, hardware: Hardware, micro_batch_size: int | None = None) -> MemoryPlan:
    """The quickest plan that fits or, if none does, the leanest."""
    plans = list(_candidates(RankCosts(work, layout, hardware), micro_batch_size))
    # Pinned memory is rounded up to a power of two.
    if 0 < 2 * work.idle_embeddings < hardware.host_memory and layout.world_size == 1:
        plans.append(_with_embedding_on_host(work, layout, hardware, micro_batch_size))
    # A host of unknown size is not assumed to hold the weights.
    if not any(plan.fits for plan in plans) and math.isfinite(hardware.host_memory):
        plans += _streaming_candidates(work, layout, hardware, micro_batch_size)
    if fitting := [plan for plan in plans if plan.fits]:
        return min(fitting, key=lambda plan: plan.seconds)
    return min(plans, key=lambda plan: (plan.host_bytes > hardware.host_memory, plan.peak_bytes, plan.seconds))


def _with_embedding_on_host(
    work: Workload, layout: Layout, hardware: Hardware, micro_batch_size: int | None
) -> MemoryPlan:
    pinned, parameters = 2 ** math.ceil(math.log2(work.idle_embeddings)), dict(work.parameters)
    key = max((key for key in parameters if key[:2] == (None, False)), key=lambda key: parameters[key][0])
    parameters[key] = [parameters[key][0] - work.idle_embeddings, parameters[key][1]]
    rest = replace(work, parameters=parameters, idle_embeddings=0)
    plan = best_plan(rest, layout, replace(hardware, host_memory=hardware.host_memory - pinned), micro_batch_size)
    # The tokens' rows cross the bus: about as many bytes as a block's input.
    rows = work.batch_size * max((block.kept["recompute"] for block in work.footprint.blocks), default=1)
    seconds = plan.seconds + rows / hardware.host_link
    return replace(plan, embedding_on_host=True, host_bytes=plan.host_bytes + pinned, seconds=seconds)


def _streaming_candidates(
    work: Workload, layout: Layout, hardware: Hardware, micro_batch_size: int | None
) -> Iterator[MemoryPlan]:
    """A few numbers of streamed blocks will do, since the optimizer's state fills any room that is left."""
    can_update = work.update is None or work.update.optimizer in _OFFLOADING_OPTIMIZERS
    if work.streamable and hardware.is_gpu and layout.world_size == 1 and can_update:
        blocks = len(work.footprint.blocks)
        for streamed in range(blocks, 0, -math.ceil(blocks / _STREAMING_CHOICES) or -1):
            yield from _candidates(RankCosts(work, layout, hardware, streamed), micro_batch_size)


def _candidates(costs: RankCosts, micro_batch_size: int | None) -> Iterator[MemoryPlan]:
    """For each choice of the coarser settings, the first policies that fit, or else the last.

    With the optimizer offloaded, leaner policies leave room for more of its state, so they are candidates too.
    """
    work, layout, hardware = costs.work, costs.layout, costs.hardware
    update, total_blocks = work.update, len(work.footprint.blocks)
    # Either the size or the count is one of these. That is every even split of up to 1,024 rows.
    small = [*range(1, 33), *(2**power for power in range(6, costs.rows.bit_length()))]
    counts = {*small, *(math.ceil(costs.rows / size) for size in small)}
    even_sizes = {math.ceil(costs.rows / count) for count in counts}
    even_sizes = {size for size in even_sizes if size <= (work.largest_microbatch or size)}
    sizes = [min(micro_batch_size, costs.rows)] if micro_batch_size else sorted(even_sizes, reverse=True)
    ladder = [policy for policy in _LADDER if hardware.is_gpu or not policy.offload] if update else _LADDER[:1]
    if update and update.policy != "auto":
        ladder = [Policy.parse(update.policy)]
        if ladder[0].offload and not hardware.is_gpu:
            raise UserError(f"--policy {update.policy} needs a GPU to offload from. Use recompute.")
    offloads = [False, True] if update and hardware.is_gpu and update.optimizer in _OFFLOADING_OPTIMIZERS else [False]
    offloads = offloads[-1:] if costs.streamed else offloads  # The update needs the same buffers.
    tiles = [None, _TILE_TOKENS] if update and work.footprint.tileable and layout.tp == layout.pp == 1 else [None]

    # Of two plans that are equally quick the first wins, and a frozen head is quicker in large chunks too.
    chunked = [(rows, chunk) for rows in sizes for chunk in dict.fromkeys([costs.large_loss_chunk(rows), None])]

    for (rows, chunk_tokens), offload, tile_tokens in product(chunked, offloads, tiles):
        if tile_tokens and rows * work.footprint.tokens <= tile_tokens * layout.cp:
            continue
        count = math.ceil(costs.rows / rows)
        chain = costs.chain(rows, count, tile_tokens, chunk_tokens)
        buffers = costs.gradient_buffers(count) + costs.streamed_gradients(count)
        # Tiling pays only once all else is recomputed. The stages of a pipeline all take one policy.
        rungs = ladder[2:] or ladder if tile_tokens else ladder
        # Most sizes of a large batch cannot fit. If none does, the leanest is the first or the last.
        peaks = (costs.parameters + buffers + sum(chain.peak([policy] * len(chain.blocks))) for policy in rungs)
        if sizes[-1] < rows < sizes[0] and all(peak > hardware.usable for peak in peaks):
            continue
        descent = list(_descend(len(chain.blocks), rungs, mixed=layout.pp == 1 and not costs.streamed))
        fits = False
        for policies in descent:
            if fits and policies[0] != policies[-1]:  # Time is linear between two rungs, so it is least at one.
                continue
            activations, gradients = chain.peak(policies)
            others = costs.parameters + sum(costs.reserved.values()) + buffers + gradients + activations
            share = costs.offloaded_share(hardware.usable - others) if offload else 0
            optimizer = costs.resident_optimizer(share)
            host = chain.host_bytes(policies) + share * costs.optimizer + costs.streamed_bytes(count)
            fits = others + optimizer <= hardware.usable and host <= hardware.host_memory
            if not fits and policies is not descent[-1]:
                continue
            held = {"parameters": costs.parameters, "optimizer": optimizer, **costs.reserved}
            slots, cache = costs.sampling(hardware.usable - sum(held.values()))
            parts = held | {"gradients": buffers + gradients, "activations": activations}
            if cache > buffers + gradients + activations:
                parts = held | {"KV cache": cache, "gradients": 0, "activations": 0}
            extra_seconds = chain.extra_seconds(policies) + costs.loss_seconds(rows, chunk_tokens)
            yield MemoryPlan(
                fits=fits and sum(parts.values()) <= hardware.usable,
                model=work.description,
                micro_batch_size=rows,
                microbatches=count,
                policies=policies if layout.pp == 1 else policies[:1] * total_blocks,
                tile_tokens=tile_tokens,
                loss_chunk_tokens=chunk_tokens,
                offload_optimizer=offload,
                breakdown={name: int(size) for name, size in parts.items()},
                host_bytes=int(host),
                budget_bytes=int(hardware.memory),
                seconds=costs.seconds(rows, count, extra_seconds, share) + costs.sampling_seconds(slots),
                slots=slots,
                cache_bytes=int(cache),
                offloaded_share=share,
                streamed_blocks=costs.streamed,
            )
            if share <= _LEAST_OFFLOAD:
                break


def _descend(blocks: int, ladder: Sequence[Policy], *, mixed: bool) -> Iterator[list[Policy]]:
    """Policies for a chain, from the quickest to the leanest.

    Each rung saves fewer bytes for its time than the one above, so all blocks take a step before any takes the next.
    The first blocks go first: what they keep is held the longest.
    """
    yield [ladder[0]] * blocks
    for upper, lower in pairwise(ladder):
        for count in range(1 if mixed else max(blocks, 1), blocks + 1):
            yield [lower] * count + [upper] * (blocks - count)


def require_fit(work: Workload, config: ModelConfig, hardware: Hardware) -> MemoryPlan:
    plan = best_plan(work, config.layout, hardware, config.micro_batch_size)
    if not plan.fits:
        raise UserError(explain_misfit(plan, work, config, hardware))
    return plan


def _least_host_memory(work: Workload, config: ModelConfig, hardware: Hardware) -> float | None:
    """With which the job would fit on these devices, if any."""
    roomy, layout = replace(hardware, host_memory=math.inf), config.layout
    plans = [*_candidates(RankCosts(work, layout, roomy), config.micro_batch_size)]
    plans += _streaming_candidates(work, layout, roomy, config.micro_batch_size)
    needs = [plan.host_bytes * min(layout.world_size, hardware.devices_per_node) for plan in plans if plan.fits]
    return host_memory_for(min(needs)) if needs else None


def explain_misfit(plan: MemoryPlan, work: Workload, config: ModelConfig, hardware: Hardware) -> str:
    """Why even the leanest plan does not fit, and what would."""

    def fits(work: Workload = work, micro_batch_size: int | None = config.micro_batch_size, **layout: Any) -> bool:
        return best_plan(work, replace(config.layout, **layout), hardware, micro_batch_size).fits

    remedies = [f"{gib(plan.peak_bytes * hardware.memory / hardware.usable)} on each device"]
    if config.micro_batch_size and fits(micro_batch_size=None):
        remedies.append("leaving out --micro-batch-size")
    if work.update and work.update.policy != "auto":
        free = work.update.model_copy(update={"policy": "auto"})
        remedies += ["leaving out --policy"] * fits(replace(work, update=free))
    if work.update and work.update.state_dtype != "int8":
        narrow = work.update.model_copy(update={"state_dtype": "int8"})
        remedies += ["--state-dtype int8"] * fits(replace(work, update=narrow))
    wider = (config.layout.fsdp << power for power in range(1, 10))
    if hardware.is_gpu and (fsdp := next((size for size in wider if fits(fsdp=size)), None)):
        remedies.append(f"--parallel {replace(config.layout, fsdp=fsdp)}")
    if host := _least_host_memory(work, config, hardware):
        remedies.append(f"--host-memory {math.ceil(host / 2**30)}GiB on a machine that has it")
    frozen = {(block, False, axes): count for (block, trains, axes), count in work.parameters.items() if trains}
    if work.footprint.tokens > 1 and all(key[1] for key in work.parameters):
        remedies += ["--lora-rank 16"] * fits(replace(work, parameters=frozen, largest_outside=0))
    beyond = ""
    if quantized := work.quantized():
        flags = "--quantize nf4" + " --lora-rank 16" * bool(work.update and not config.uses_lora)
        # Without streaming, and on a device so small that the plan is the leanest.
        least = best_plan(
            quantized, config.layout, replace(hardware, memory=1, host_memory=math.inf if hardware.is_gpu else 0)
        )
        needed = gib(least.peak_bytes * hardware.memory / hardware.usable)
        if fits(quantized):
            remedies.append(f"{flags}, which changes the result a little and needs {needed}")
        else:
            beyond = f" With {flags} it would need {needed}."
    if plan.peak_bytes - plan.breakdown["activations"] < hardware.usable and work.footprint.tokens > 1:
        remedies.append("a shorter --seq-len")
    where = ", ".join(f"{name} {gib(size)}" for name, size in plan.breakdown.items())
    return (
        f"The job does not fit in {gib(hardware.memory)}: even the leanest plan needs {gib(plan.peak_bytes)} "
        f"({where}). It would with {', or '.join(remedies)}.{beyond}"
        + ("" if config.memory else " To try all the same, give a larger --memory.")
    )
