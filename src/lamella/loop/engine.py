"""A model on its ranks, with its task: the one way in which a batch is run, for training, evaluation or inference."""

import gc
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lamella.built_in import unsupported_axis
from lamella.data import Order
from lamella.data.batch.interface import DatasetInfo
from lamella.kernels.operators import widen
from lamella.kernels.optim.loss_scale import LossScale
from lamella.loop.adjoints import BlockRuntime
from lamella.loop.balancing import Balancing
from lamella.loop.batches import MicrobatchData, MicrobatchLoader, longest_row, seed_generators
from lamella.loop.graphing import graph_blocks, ungraph_blocks
from lamella.loop.workload import job_workload
from lamella.models.formats import use_format
from lamella.models.modes import evaluating
from lamella.optim.groups import in_own_names
from lamella.options import JobConfig, ModelConfig, UpdateConfig
from lamella.parallel import Mesh, Microbatch, ParallelModel, Plan
from lamella.parallel.mesh import ranks_on_device
from lamella.parallel.model import connect_groups
from lamella.planner.frozen import idle_embeddings, keep_on_host
from lamella.planner.hardware import avoid_fragmentation, describe_hardware
from lamella.planner.leaner import leaner_plan
from lamella.planner.planning import MemoryPlan, require_fit
from lamella.pretrained.providers import ModelProvider
from lamella.seeds import derive_seed
from lamella.tasks.base import Inputs, Rollout, RunState, Task, checked_loss

# The loss is a sum, so this is what 2^16 is for a mean over 8,192 tokens.
_FIRST_LOSS_SCALE = 8.0


def model_dtype(config: ModelConfig, on_gpu: bool) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if not on_gpu:
        return torch.float32
    # A plan can be for a GPU that is not here.
    lacks_bfloat16 = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if lacks_bfloat16 else torch.bfloat16


def build_model(
    config: ModelConfig, provider: ModelProvider, task: Task, dataset: Any, on_gpu: bool
) -> tuple[nn.Module, Plan]:
    """The whole model and its parallel plan. A layout that does not suit them is refused."""
    if refused := task.refused_axes(config.layout):
        raise unsupported_axis(config.task, refused[0], task.axes)
    torch.manual_seed(derive_seed(config.seed, "build"))
    model = provider.build(model_dtype(config, on_gpu), task, dataset)
    if config.fp8:
        use_format(model, "fp8")
    plan = provider.plan(model)
    plan.check(model, config.layout, config.pipeline_schedule)
    return model, plan


class Engine:
    """Builds this rank's part of the job's model, fits it to the memory, and loads its weights.

    When `stack` closes, the model's blocks are restored.
    """

    model: ParallelModel
    mesh: Mesh
    run_state = RunState()

    def __init__(
        self,
        config: JobConfig,
        provider: ModelProvider,
        task: Task,
        datasets: Sequence[Any],
        passes: Sequence[Any],
        mesh: Mesh,
        stack: ExitStack,
    ) -> None:
        self.config, self.provider, self.task, self.mesh = config, provider, task, mesh
        on_gpu = mesh.device.type == "cuda"
        self.dtype = model_dtype(config, on_gpu)
        model, plan = build_model(config, provider, task, datasets[0], on_gpu)
        provider._require_values(model)
        self.parameter_names, other_names = [name for name, _ in model.named_parameters()], provider._transformers_names
        self.groups = in_own_names(getattr(config, "groups", ()), dict(model.named_parameters()), other_names)
        blocks = list(plan.named_blocks(model))
        self.memory = self._fit_to_memory(model, plan, datasets)

        compiled = getattr(config, "compile", False)
        if compiled is None:
            compiled = on_gpu and not self.memory.tile_tokens  # The compiler cannot see into the loop over tiles.
        self.blocks = BlockRuntime(blocks, self.memory.policies, passes, compiled, config.seed, mesh)
        self.blocks.accept_other_names(self.parameter_names, other_names)
        graphed = on_gpu and compiled and provider._allows_cuda_graphs
        self.graphs = graph_blocks(model, config, self.memory) if graphed else None
        stack.callback(self.release_graphs)
        stack.callback(self.blocks.remove)
        stack.enter_context(self.memory.recomputing_mlps([model.get_submodule(name) for name in blocks]))

        accumulate = isinstance(config, UpdateConfig) and self.memory.microbatches > 1
        self.model = ParallelModel(
            model,
            plan,
            mesh,
            schedule=config.pipeline_schedule,
            prepare=self.blocks.wrap,
            accumulate=accumulate,
            streamed=[blocks[index] for index in self.memory.streamed_blocks],
        )
        provider.load(self.model)
        self.loss_scale = LossScale(_FIRST_LOSS_SCALE, mesh.device) if self.dtype == torch.float16 else None
        for handle in self.blocks.handles:
            handle.loss_scale = self.loss_scale.value if self.loss_scale else 1.0
        self.balancing = Balancing(model, self.model, task)
        for stage in self.model.stages:
            if not stage.training:  # In a model in training mode, submodules that its author put in eval mode stay so.
                stage.train()
        task.start(self, datasets)

    def _fit_to_memory(self, model: nn.Module, plan: Plan, datasets: Sequence[Any]) -> MemoryPlan:
        """Choose the memory plan, and prepare the model for it."""
        config, mesh, on_gpu = self.config, self.mesh, self.mesh.device.type == "cuda"

        def row() -> Inputs:
            return self.task.inputs(model, self.task.prepare(longest_row(datasets[0])), {})

        work = job_workload(config, self.provider, self.task, model, plan, datasets, row, on_gpu)
        connect_groups(model, plan, mesh, config.pipeline_schedule)
        own = describe_hardware(
            mesh.device, config.memory, sharers=ranks_on_device(mesh), host_memory=config.host_memory
        )
        # All ranks must choose alike, so they plan for the one with the least memory.
        hardware = min(mesh.gather(own), key=lambda each: each.memory)
        memory = require_fit(work, config, hardware)
        if on_gpu and memory.peak_bytes > hardware.memory / 2:
            avoid_fragmentation()
        memory.prepare(model, work.footprint)
        if memory.embedding_on_host:
            keep_on_host(idle_embeddings(model, list(plan.named_blocks(model))), mesh.device)
        return memory

    def release_graphs(self) -> None:
        """Free the memory that CUDA graphs hold. The next steps record them again."""
        if self.graphs is not None:
            self.graphs.release()

    def step_down(self, *, may_split: bool) -> bool:
        """After a step has run out of memory, forget it and take a leaner plan. False if there is none.

        Other ranks would be waiting in a collective. Passes, streamed blocks and a task with state of its own may have
        acted on half a step.
        """
        config, (stage, *_) = self.config, self.model.stages
        has_acted = self.blocks.passes or self.memory.streamed_blocks or self.task.state_dict()
        if self.mesh.layout.world_size > 1 or has_acted:
            return False
        may_recompute, may_split = getattr(config, "policy", "") == "auto", may_split and not config.micro_batch_size
        if (plan := leaner_plan(self.memory, may_recompute=may_recompute, may_split=may_split)) is None:
            return False
        self.release_graphs()
        ungraph_blocks(stage)
        stage.zero_grad()
        for metric in self.task.metrics.values():
            metric.take(self.mesh.device)
        self.blocks.rewrap(stage, plan.policies)
        plan.chunk_loss(stage)
        if plan.microbatches > 1:
            self.model._accumulate()
        self.memory = plan
        gc.collect()  # The failed step's graph may lie in a reference cycle.
        torch.cuda.empty_cache()
        return True

    def _scaled(self, value: Tensor) -> Tensor:
        """`value` times the loss scale, as all gradients are in float16."""
        return value if self.loss_scale is None else widen(value) * self.loss_scale.value

    def feed(self, dataset: Any, *, shuffle: bool, drop_last: bool = False) -> MicrobatchLoader:
        config, lengths = self.config, DatasetInfo.of(dataset).lengths
        order = Order(
            len(dataset), config.batch_size, config.seed, shuffle=shuffle, lengths=lengths, drop_last=drop_last
        )
        replica = self.mesh.data_rank, self.mesh.data_size
        return MicrobatchLoader(dataset, order, self.memory.micro_batch_size, self.task.prepare, *replica, config.seed)

    def roll_out(self, dataset: Any, shares: Sequence[MicrobatchData], train: bool) -> Rollout:
        """The microbatches that the task makes of the data's."""
        if self.task.samples_replies:  # A user's functions must draw the same numbers after a restart.
            seed_generators(derive_seed(shares[0].seed, "rollout"))
        return self.task.roll_out(self, dataset, shares, train)

    def microbatches(self, batches: Iterable[Any], seed: int) -> list[MicrobatchData]:
        """From batches that a task has made on the host. Their `rows` are the `example` of each document."""
        shares = []
        for batch in batches:
            real = batch["example"] >= 0
            rows = batch["example"][real & (batch["positions"] == 0)].tolist()
            shares.append(MicrobatchData(self.task.prepare(batch), rows, int(real.sum()), seed).to(self.mesh.device))
        return shares

    def run(self, shares: Sequence[MicrobatchData], finish: Callable[..., Tensor], train: bool) -> None:
        """Run the microbatches. Where the outputs appear, `finish(outputs, share, state)` gives what to minimise."""
        # The stages of a pipeline must draw the same random inputs, but different dropout masks.
        torch.manual_seed(shares[0].seed)
        microbatches = []
        for share in shares:
            state: dict[str, Any] = {}
            inputs = self.task.inputs(self.model.stages[0], share.batch, state)
            balancing = self.balancing.inputs(share, inputs) if train else {}
            kwargs = inputs.kwargs | {name: self._scaled(weights) for name, weights in balancing.items()}
            microbatches.append(Microbatch(inputs.args, kwargs, partial(finish, share=share, state=state)))
        torch.manual_seed(derive_seed(shares[0].seed, "stage", self.mesh.index("pp")))
        self.model.run(microbatches, train=train)

    def compute_loss(self, shares: Sequence[MicrobatchData], train: bool) -> Tensor:
        """Run the microbatches through the task's loss, with gradients if `train`.

        Returns statistics summed over all ranks, on the device: the loss's total, its weight, the number of tokens,
        and then the task's metrics.
        """
        sums = torch.zeros(3, dtype=torch.float64, device=self.mesh.device)

        def finish(outputs: Any, share: MicrobatchData, state: dict[str, Any]) -> Tensor:
            loss = checked_loss(self.task.loss(outputs, share.batch, state))
            if not share.rows:
                return loss.total * 0
            with torch.no_grad():
                self.task.measure(outputs, share.batch, state)
                for total, term in zip(sums, (loss.total, loss.weight, share.tokens), strict=True):
                    total += term.reshape(()) if isinstance(term, Tensor) else term
            return self._scaled(loss.total)

        self.run(shares, finish, train)
        statistics = torch.cat([sums, *(metric.take(sums.device) for metric in self.task.metrics.values())])
        return self.mesh.sum(statistics if self.model.reports else torch.zeros_like(statistics))

    def summarise(self, statistics: Tensor) -> dict[str, Any]:
        """The loss and the metrics, from a sum of `compute_loss`'s results on the host."""
        metrics = self.task.metrics
        sums, *parts = statistics.split([3, *(metric.size for metric in metrics.values())])
        total, weight, tokens = sums.tolist()
        results = {"loss": total / weight if weight else math.nan, "weight": weight, "tokens": int(tokens)}
        return results | {name: metrics[name].compute(part) for name, part in zip(metrics, parts, strict=True)}

    def epoch(self, dataset: Any) -> Iterator[list[MicrobatchData]]:
        """This rank's microbatches for each batch of a data set, in order."""
        loader = self.feed(dataset, shuffle=False)
        return loader.steps(range(loader.order.steps_per_epoch), self.mesh.device, self.config.workers)

    def evaluating(self) -> AbstractContextManager[None]:
        return evaluating(self.model.stages)

    def evaluate(self, dataset: Any) -> dict[str, Any]:
        with self.evaluating():
            rollouts = (self.roll_out(dataset, shares, train=False) for shares in self.epoch(dataset))
            statistics = sum(self.compute_loss(each.microbatches, train=False) for each in rollouts)
        assert isinstance(statistics, Tensor)
        return self.summarise(statistics.cpu())
