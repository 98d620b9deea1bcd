"""A model spread over a mesh."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from lamella.parallel.mesh import Mesh
from lamella.parallel.plan import Microbatch, Plan


class ParallelModel:
    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        mesh: Mesh,
        *,
        schedule: str = "1f1b",
        prepare: Callable[[nn.Module], object] | None = None,
        accumulate: bool = False,
    ) -> None:
        plan.check(model, mesh.layout, schedule)
        if mesh.layout.world_size > 1:
            raise NotImplementedError
        self.mesh = mesh
        self.stages = [model]
        self.reports = True
        if prepare is not None:
            prepare(model)
        made: dict[Tensor, Tensor] = {}
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                if parameter.is_meta:
                    fresh = nn.Parameter(torch.empty_like(parameter, device=mesh.device), parameter.requires_grad)
                    setattr(module, name, made.setdefault(parameter, fresh))
        model._apply(lambda t: torch.empty_like(t, device=mesh.device) if t.is_meta else t.to(mesh.device))
        if accumulate:
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.grad_dtype = torch.promote_types(parameter.dtype, torch.float32)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return self.stages[0].named_parameters()

    def microbatch_count(self, at_least: int) -> int:
        return at_least

    def run(self, microbatches: Sequence[Microbatch], train: bool) -> None:
        if train:
            self.stages[0].zero_grad()
        with torch.set_grad_enabled(train):
            for args, kwargs, finish in microbatches:
                loss = finish(self.stages[0](*args, **kwargs))
                if train:
                    loss.backward()

    def grad_norm(self) -> Tensor:
        squares = [p.grad.float().square().sum() for _, p in self.named_parameters() if p.grad is not None]
        return sum(squares, torch.zeros((), device=self.mesh.device)).sqrt()
