"""The cost model: one rank's memory and time for a step under a layout. See docs/reference/memory.md."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import nn

from lamella.backward.footprint import Footprint, ModelFootprint
from lamella.backward.recompute.policy import Mode, Policy
from lamella.kernels.optim.int8 import BLOCK_SIZE
from lamella.optim.offload import BUFFER_BYTES, BUFFERS
from lamella.options import UpdateConfig
from lamella.parallel import Layout, Plan
from lamella.parallel.pipeline.schedules import Schedule
from lamella.planner.frozen import Dequantizing
from lamella.planner.hardware import Hardware
from lamella.spmd import S

_FP32 = torch.float32.itemsize
# How many moments an optimizer keeps, where it is not two.
_MOMENTS = {"sgd": 1, "muon": 1}
_LARGEST_LOGITS = 6 << 30
# Offloaded inputs that are on the device at once: one on its way out or back, and one in use.
_IN_TRANSIT = 2


@dataclass(frozen=True)
class BlockCost:
    """What one block needs for one microbatch, in bytes and seconds."""

    kept: Mapping[Mode, float]
    """Held from its forward pass until its backward pass."""
    working: float
    """Needed during its backward pass, on top of all that `keep` holds."""
    gradients: float
    """Left behind by its backward pass. Zero if the gradients' buffers exist already."""
    recompute_seconds: Mapping[Mode, float]
    offload_seconds: float
    spared: float = 0
    """The part of `working` that a recomputed block does without."""


@dataclass(frozen=True)
class Chain:
    """The blocks on one device, with what happens at their two ends."""

    blocks: Sequence[BlockCost]
    at_the_loss: float
    """Needed between the last block's forward pass and its backward pass."""
    after_the_loss: float
    """The part of that which stays: the head's gradients."""
    at_the_end: float
    """Needed after the first block's backward pass, on top of the gradients so far."""
    in_flight: int = 1
    """Microbatches that have been run forward but not yet backward."""

    def peak(self, policies: Sequence[Policy]) -> tuple[float, float]:
        """The activations and the new gradients at the fullest moment."""
        pairs = list(zip(self.blocks, policies, strict=True))
        kept = [0.0 if policy.offload else block.kept[policy.mode] for block, policy in pairs]
        transit = _IN_TRANSIT * max((block.kept[policy.mode] for block, policy in pairs if policy.offload), default=0)
        held, gradients = self.in_flight * sum(kept) + transit, self.after_the_loss
        moments = [(held + self.at_the_loss - gradients, gradients)]
        for (block, policy), own in zip(reversed(pairs), reversed(kept), strict=True):
            held, gradients = held - own, gradients + block.gradients
            working = block.working - block.spared * (policy.mode == "recompute")
            moments.append((held + block.kept["keep"] + working, gradients))
        moments.append((held - transit, gradients + self.at_the_end))
        return max(moments, key=sum)

    def host_bytes(self, policies: Sequence[Policy]) -> float:
        pairs = zip(self.blocks, policies, strict=True)
        return self.in_flight * sum(block.kept[policy.mode] for block, policy in pairs if policy.offload)

    def extra_seconds(self, policies: Sequence[Policy]) -> float:
        """What the policies add to a microbatch's time."""
        pairs = zip(self.blocks, policies, strict=True)
        return sum(
            block.recompute_seconds[policy.mode] + policy.offload * block.offload_seconds for block, policy in pairs
        )


@dataclass
class Weights:
    """The parameters of a block, or of what lies outside the blocks, that one rank computes with."""

    size: float = 0
    trainable: float = 0
    """In elements, where `size` is in bytes."""
    at_rest: float = 0
    """The part of `size` that FSDP leaves on the rank between uses."""
    trainable_at_rest: float = 0


@dataclass(frozen=True)
class Workload:
    """A step, before it is laid out."""

    footprint: ModelFootprint
    parameters: dict[tuple[int | None, bool, frozenset[str]], list[float]]
    """Bytes and elements, by block (None: outside), by whether they train, and by the axes that shard them."""
    largest_outside: float
    """The bytes of the largest trainable parameter outside the blocks."""
    itemsize: int
    batch_size: int
    schedule: Schedule
    update: UpdateConfig | None
    """None for a job that only runs forward."""
    dtype: str = "bfloat16"
    row_lengths: Mapping[int, int] = field(default_factory=dict)
    """The trainable elements by the size of their parameter's last dimension; 1 for a vector."""
    streamable: bool = False
    dequantizing: Dequantizing = field(default_factory=Dequantizing)
    idle_embeddings: float = 0
    """The bytes of the embeddings that can stay in host memory."""
    quantized: Callable[[], "Workload | None"] = lambda: None
    """The same step with `--quantize nf4`, and with LoRA if it trains, where that is another one."""
    description: str = ""
    row_tokens: int | None = None
    """The length of a row, if the task has chosen it."""
    largest_microbatch: int | None = None
    reserved: Mapping[str, int] = field(default_factory=dict)
    """The bytes that the task holds on each device, by what they are for."""
    copies_weights: bool = False
    sampling_bytes: Callable[[int, Layout], float] | None = None
    """What it takes to sample so many sequences at once, before each step, for a task that does."""


def count_parameters(
    model: nn.Module, plan: Plan, blocks: Sequence[str]
) -> dict[tuple[int | None, bool, frozenset[str]], list[float]]:
    types = {axis: plan.parameter_types(model, axis) for axis in ("tp", "ep")}
    block_of = {p: index for index, name in enumerate(blocks) for p in model.get_submodule(name).parameters()}
    counts: dict[tuple[int | None, bool, frozenset[str]], list[float]] = defaultdict(lambda: [0, 0])
    for name, parameter in model.named_parameters():
        axes = frozenset(axis for axis in types if isinstance(types[axis].get(name), S))
        count = counts[block_of.get(parameter), parameter.requires_grad, axes]
        count[0] += parameter.nbytes
        count[1] += parameter.numel()
    return dict(counts)


class RankCosts:
    """The costs on the busiest rank. Under pipelining it is taken to hold both the embedding and the head."""

    def __init__(self, work: Workload, layout: Layout, hardware: Hardware, streamed: int = 0) -> None:
        self.work, self.layout, self.hardware = work, layout, hardware
        #: The blocks whose weights and gradients are on the host. Spread evenly, they are fetched while others run.
        self.streamed = [index * len(work.footprint.blocks) // streamed for index in range(streamed)]
        self.rows = math.ceil(work.batch_size / layout.data_size)
        held = math.ceil(len(work.footprint.blocks) / layout.pp)
        self._footprints = work.footprint.blocks[len(work.footprint.blocks) - held :]
        weights: dict[int | None, Weights] = defaultdict(Weights)
        for (block, trains, axes), (size, elements) in work.parameters.items():
            ways = math.prod(getattr(layout, axis) for axis in axes)
            # FSDP also spreads over cp; ep has already used some of its ranks for the experts.
            spread = layout.fsdp * layout.cp // math.gcd(layout.fsdp, layout.ep if "ep" in axes else 1)
            spread = spread if layout.fsdp > 1 else 1
            own = weights[block]
            own.size += size / ways
            own.at_rest += size / ways / spread
            own.trainable += trains * elements / ways
            own.trainable_at_rest += trains * elements / ways / spread
        self._outside = weights[None]
        self._weights = [weights[index] for index in range(len(work.footprint.blocks))][-held:] if held else []
        self._all = [self._outside, *self._weights]
        self._streamed = [self._weights[index] for index in self.streamed]
        self._trainable = sum(each.trainable_at_rest for each in self._all)
        # Whether FSDP gathers and reduces a block at a time. A pipeline keeps its stages whole.
        self._reshards = layout.fsdp > 1 and layout.pp == 1

    @cached_property
    def parameters(self) -> float:
        at_rest = sum(each.at_rest for each in self._all)
        if self.layout.fsdp == 1:  # Two streamed blocks are on the device at a time.
            sizes = [each.size for each in self._streamed]
            return at_rest - sum(sizes) + min(2 * max(sizes, default=0), sum(sizes))
        if not self._reshards:
            return at_rest + sum(each.size for each in self._all)
        # Two gathers' buffers exist at a time. They have a stream of their own, so nothing else can reuse their memory.
        return at_rest + self._outside.size + sum(sorted(each.size for each in self._all)[-2:])

    @cached_property
    def optimizer(self) -> float:
        if (update := self.work.update) is None:
            return 0
        moment = getattr(torch, update.moment_dtype(self.work.dtype)).itemsize
        if update.state_dtype == "int8":  # Rows that tp may not cut into whole blocks have bfloat16 moments.
            lengths = self.work.row_lengths
            narrow = sum(count for length, count in lengths.items() if length % (BLOCK_SIZE * self.layout.tp) == 0)
            moment = 2 - (1 - 1 / BLOCK_SIZE) * narrow / max(sum(lengths.values()), 1)
        master = _FP32 * (update.keeps_master(self.work.dtype) and self.work.itemsize < _FP32)
        return self._trainable * (_MOMENTS.get(update.optimizer, 2) * moment + master)

    @cached_property
    def reserved(self) -> dict[str, float]:
        copy = {"reference weights": self._trainable * self.work.itemsize} if self.work.copies_weights else {}
        return {**self.work.reserved, **copy}

    def sampling(self, room: float) -> tuple[int, float]:
        """The sequences to sample at once, and their bytes: the fewest turns that fit in `room`, evenly filled."""
        if (needed := self.work.sampling_bytes) is None:
            return 0, 0
        most = bisect_right(range(1, self.rows + 1), room, key=lambda slots: needed(slots, self.layout))
        slots = math.ceil(self.rows / math.ceil(self.rows / max(most, 1)))
        return slots, needed(slots, self.layout)

    def sampling_seconds(self, slots: int) -> float:
        """Each token reads the weights. Half of a row is taken to be sampled."""
        tokens = math.ceil(self.rows / slots) * self.work.footprint.tokens / 2 if slots else 0
        return tokens * sum(each.size for each in self._all) / self.hardware.bandwidth

    def offloaded_share(self, room: float) -> float:
        """How much of the optimizer's state must be on the host, in whole percent, given `room` on the device."""
        return min(max(math.ceil(100 * (1 - (room - BUFFERS * BUFFER_BYTES) / max(self.optimizer, 1))), 1), 100) / 100

    def resident_optimizer(self, offloaded: float) -> float:
        return (1 - offloaded) * self.optimizer + BUFFERS * BUFFER_BYTES * bool(offloaded)

    def gradient_buffers(self, microbatches: int) -> float:
        """Gradients that exist all through a step, because they are sums in fp32."""
        if self.work.update is None or (microbatches == 1 and (self.layout.world_size == 1 or self._reshards)):
            return 0
        whole = sum(each.trainable for each in self._all) if self.layout.fsdp > 1 and not self._reshards else 0
        return _FP32 * (self._trainable + whole)

    def streamed_gradients(self, microbatches: int) -> float:
        """What streaming adds to `gradient_buffers`: a gradient that is leaving or, of sums, three in place of all."""
        elements = [each.trainable for each in self._streamed] if self.work.update else []
        largest = max(elements, default=0)
        return largest * self.work.itemsize if microbatches == 1 else _FP32 * (3 * largest - sum(elements))

    def streamed_bytes(self, microbatches: int) -> float:
        """The streamed weights and gradients in host memory."""
        itemsize = bool(self.work.update) * (self.work.itemsize if microbatches == 1 else _FP32)
        return sum(each.size + itemsize * each.trainable for each in self._streamed)

    def _streaming_seconds(self, microbatches: int, compute: float) -> float:
        """Copies cost time mostly where they outlast a microbatch's `compute`. Nothing hides those of the update."""
        link, total = self.hardware.host_link, self.streamed_bytes(microbatches)
        weights = sum(each.size for each in self._streamed)
        if self.work.update is None:
            return microbatches * max(weights / link - compute, 0)
        backward = weights if microbatches == 1 else total
        exposed = max(weights / link - compute / 4, 0) + max(backward / link - compute * 3 / 4, 0) + total / link / 20
        trained = sum(each.trainable for each in self._streamed) * self.work.itemsize
        return microbatches * exposed + (trained + total - weights) / link

    def large_loss_chunk(self, rows: int) -> int | None:
        """A chunk that saves passes over the head's gradient, if there is one."""
        footprint = self.work.footprint
        if not (self.hardware.is_gpu and self.work.update and footprint.logit_bytes and self.layout.tp == 1):
            return None
        tokens = min(self._loss_tokens(rows), int(_LARGEST_LOGITS / footprint.logit_bytes) // 2048 * 2048)
        return tokens if tokens > footprint.chunk_tokens else None

    def loss_seconds(self, rows: int, chunk_tokens: int | None) -> float:
        """Each chunk reads and writes the sum of the head's gradient."""
        footprint = self.work.footprint
        chunks = self._loss_tokens(rows) / max(chunk_tokens or footprint.chunk_tokens, 1)
        return chunks * 2 * footprint.loss_bytes / self.layout.tp / self.hardware.bandwidth

    def _loss_tokens(self, rows: int) -> int:
        return rows * math.ceil(self.work.footprint.tokens / self.layout.cp)

    def chain(self, rows: int, microbatches: int, tile_tokens: int | None, chunk_tokens: int | None) -> Chain:
        share = rows / (self.layout.tp * self.layout.cp)
        footprint, itemsize = self.work.footprint, self.work.itemsize
        tiled = min(1, tile_tokens / (share * footprint.tokens)) if tile_tokens else 1
        summed = self.gradient_buffers(microbatches) > 0
        blocks = [
            self._block(*pair, share, tiled, summed or self._reshards or index in self.streamed)
            for index, pair in enumerate(zip(self._footprints, self._weights, strict=True))
        ]
        if self._reshards:
            blocks = [self._resharded(*pair, summed) for pair in zip(blocks, self._weights, strict=True)]
        outside = share * (footprint.outside.kept["keep"] + footprint.outside.working) + rows * footprint.output_bytes
        logits = footprint.logit_bytes * min(chunk_tokens or footprint.chunk_tokens, self._loss_tokens(rows))
        # A single chunk needs no fp32 sum of the head's gradient.
        whole = chunk_tokens == self._loss_tokens(rows)
        loss = max(logits, footprint.loss_bytes / 2) if whole else (footprint.loss_bytes + logits) / self.layout.tp
        if self.work.update is None:
            return Chain(blocks, outside + loss, 0, 0)
        largest = self.work.largest_outside / self.layout.tp
        gradients = 0 if summed and not self._reshards else self._outside.trainable * itemsize
        in_flight = min(microbatches, self.work.schedule.in_flight * self.layout.pp) if self.layout.pp > 1 else 1
        # The head's gradient comes first. The embedding's is made whole before it is added to anything.
        first = min(gradients, largest)
        last = max(gradients - first, largest * (3 if summed else 1))
        if self._reshards:
            # The fp32 copy of these gradients replaces their whole weights. Until then, a block's copy is still held.
            copy = _FP32 * (self._outside.trainable + self._outside.trainable_at_rest) - self._outside.size
            held = _FP32 * max((each.trainable for each in self._weights), default=0)
            last = gradients - first + max(copy, largest + held)
        return Chain(blocks, outside + loss + largest, first, last, math.ceil(in_flight))

    def _resharded(self, cost: BlockCost, weights: Weights, summed: bool) -> BlockCost:
        """A block is whole while it runs, and the fp32 gradients of the one after it are still being reduced."""
        trainable = weights.trainable if self.work.update else 0
        shard = 0 if summed or not trainable else _FP32 * weights.trainable_at_rest
        return replace(cost, working=cost.working + weights.size + _FP32 * trainable, gradients=shard)

    def _block(self, block: Footprint, weights: Weights, share: float, tiled: float, summed: bool) -> BlockCost:
        hardware = self.hardware
        kept = {mode: share * size + block.fixed.get(mode, 0) / self.layout.ep for mode, size in block.kept.items()}
        working, forward = share * block.working, share * block.flops / hardware.flops
        gradients = weights.trainable * self.work.itemsize
        seconds: dict[Mode, float] = {
            "keep": 0,
            "selective": 3 * (kept["keep"] - kept["selective"]) / hardware.bandwidth,
            "recompute": forward + kept["keep"] / hardware.bandwidth,
        }
        # Copies run beside the forward pass, and cost time mostly where they outlast it.
        copy = kept["recompute"] / hardware.host_link
        cost = BlockCost(kept, working, gradients, seconds, max(copy - forward, 0) + copy / 20)
        if tiled < 1:
            inner = share * block.tileable
            kept = kept | {"keep": kept["keep"] + working - inner}
            seconds = {mode: each + forward * (2 / 3) for mode, each in seconds.items()}
            working = inner * tiled + 2 * gradients + kept["keep"] / 2
            cost = replace(cost, kept=kept, working=working, recompute_seconds=seconds)
        elif self.layout.tp > 1:
            kept = {mode: size + share * block.unfused.get(mode, 0) for mode, size in kept.items()}
            cost = replace(cost, kept=kept, working=working - share * block.unfused.get("keep", 0))
        elif self.work.update:
            cost = replace(cost, spared=share * block.spared)
        dequantized = self.work.dequantizing.at_once * self.work.itemsize / self.layout.tp
        scratch = block.scratch / self.layout.ep
        if self.work.update is None:
            working = kept["keep"] + dequantized + scratch
            return replace(cost, kept=dict.fromkeys(kept, 0.0), working=working, gradients=0)
        # A third of the working memory is the activation's gradient, which is gone by the largest matmul.
        cost = replace(cost, working=max(cost.working, cost.working * 2 / 3 + dequantized) + scratch)
        return replace(cost, working=cost.working + gradients, gradients=0) if summed else cost

    def seconds(self, rows: int, microbatches: int, extra: float, offloaded: float) -> float:
        """A step's time. `extra` is what the policies add to each microbatch."""
        layout, hardware, footprint = self.layout, self.hardware, self.work.footprint
        share = rows / (layout.tp * layout.cp)
        passes = 3 if self.work.update else 1
        flops = sum(block.flops for block in self._footprints) + footprint.outside.flops / layout.pp
        traffic = sum(
            share * block.kept["keep"] + each.size for block, each in zip(self._footprints, self._weights, strict=True)
        )
        trainable = sum(each.trainable for each in self._all)
        # A packed weight is written out as floats, and read again.
        traffic += 2 * self.work.dequantizing.each_pass * self.work.itemsize / (layout.tp * layout.pp)
        traffic = passes * traffic + (microbatches > 1) * trainable * (2 * _FP32 + self.work.itemsize)
        compute = passes * share * flops / hardware.flops + traffic / hardware.bandwidth + extra
        compute = max(compute, len(self._footprints) * hardware.launch_seconds)

        # Activations cross tp eight times a block, and cp and ep about four times. Nothing hides that.
        hidden = share * sum(block.kept["recompute"] for block in self._footprints)
        exposed = self._transfer(8 * hidden * layout.tp, layout.tp, layout.tp)
        exposed += self._transfer(4 * hidden, layout.cp, layout.tp * layout.cp)
        exposed += self._transfer(16 * hidden, layout.ep, layout.tp * layout.cp * layout.ep)
        # Gathering parameters and summing gradients overlap with compute, all but about a tenth.
        span = layout.tp * layout.cp * layout.fsdp
        sharded = self._transfer(2 * sum(each.size for each in self._all) + _FP32 * trainable, layout.fsdp, span)
        replicas = layout.dp * (layout.cp if layout.fsdp == 1 else 1)
        once = self._transfer(2 * _FP32 * self._trainable, replicas, span * layout.dp)
        once, each = (once + sharded, 0) if layout.pp > 1 else (once, sharded)
        microbatch = max(compute, each) + each / 10 + exposed
        slots = microbatches + (layout.pp - 1) * self.work.schedule.bubble
        update = self.optimizer * (offloaded / hardware.host_link + (1 - offloaded) * 3.5 / hardware.bandwidth)
        streaming = self._streaming_seconds(microbatches, compute)
        return slots * microbatch + max(once - compute / 2, once / 10) + update + streaming

    def _transfer(self, size: float, ranks: int, span: int) -> float:
        """The time of a ring collective among `ranks` that lie within `span` consecutive devices."""
        link = self.hardware.node_link if span <= self.hardware.devices_per_node else self.hardware.network
        return size * (ranks - 1) / ranks / link
