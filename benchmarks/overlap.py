"""When FSDP's collectives start on the device, and how long the device then has other work before it needs them."""

import statistics
import time
from collections import Counter, defaultdict

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

ON_GPU = torch.cuda.is_available()
# A collective with less compute to hide behind counts as exposed.
_LEAST_LEAD_S = 1e-3


class Mark:
    """A place in the current stream. Read it only once the device has passed it."""

    def __init__(self):
        self.issued = time.perf_counter()
        self._event = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)) if ON_GPU else None

    def since(self, other):
        """In seconds, as the device reached them."""
        return other._event.elapsed_time(self._event) / 1000 if ON_GPU else self.issued - other.issued


class _Gather(DefaultAllGather):
    def __init__(self, trace, name):
        self.trace, self.name, self.pending = trace, name, None

    def __call__(self, output_tensor, input_tensor, group, async_op=False):
        is_backward = torch._C._current_graph_task_id() != -1
        self.pending = "backward gathers" if is_backward else "forward gathers", output_tensor.nbytes, Mark()
        if not self.trace.fake:
            return super().__call__(output_tensor, input_tensor, group, async_op)
        # The fake group would launch a copy for each rank. Rank 0's shard is in place already.
        output_tensor.view(group.size(), -1)[1:].copy_(input_tensor)
        return None

    def before(self, wait):
        def marked_wait():
            if self.pending:
                self.trace.add(self.name, *self.pending, needed=Mark())
            self.pending = None
            wait()

        return marked_wait


class _Reduce(DefaultReduceScatter):
    def __init__(self, trace, name):
        self.trace, self.name = trace, name

    def __call__(self, output_tensor, input_tensor, group, op, async_op=False):
        self.trace.reduction = self.name, "reductions", input_tensor.nbytes, Mark()
        if not self.trace.fake:
            return super().__call__(output_tensor, input_tensor, group, op, async_op)
        # PyTorch 2.11's fake group leaves the output uninitialized, and a step with NaN in it would be skipped.
        output_tensor.copy_(input_tensor[: len(output_tensor)])
        return None

    def before(self, wait):
        def marked_wait(*arguments):
            if self.trace.reduction:
                self.trace.add(*self.trace.reduction, needed=Mark())
            self.trace.reduction = None
            return wait(*arguments)

        return marked_wait


class Trace:
    """Marks each collective of a model under FSDP. With `fake`, it also stands in for the other ranks."""

    def __init__(self, model, fake):
        self.fake, self.reduction, self._collectives = fake, None, []
        for name, unit in model.named_modules():
            if isinstance(unit, FSDPModule):
                gather, reduce = _Gather(self, name or "root"), _Reduce(self, name or "root")
                unit.set_custom_all_gather(gather)
                unit.set_custom_reduce_scatter(reduce)
                group = unit._get_fsdp_state()._fsdp_param_group
                group.wait_for_unshard = gather.before(group.wait_for_unshard)
                # A reduction is waited for when the next one is due, or when the backward pass ends.
                group.post_backward = reduce.before(group.post_backward)
                group.finalize_backward = reduce.before(group.finalize_backward)

    def add(self, name, kind, size, started, needed):
        self._collectives.append((name, kind, size, started, needed))

    def clear(self):
        self._collectives.clear()

    def summary(self, idle):
        """`idle` is a mark that an idle device reached at once, which relates its clock to the host's."""
        kinds = defaultdict(list)
        for name, kind, size, started, needed in self._collectives:
            kinds[kind].append((name, size, needed.since(started)))
        found = {
            kind: {
                "count": len(members),
                "exposed": Counter(name for name, _, lead in members if lead < _LEAST_LEAD_S),
                "median_lead_ms": 1000 * statistics.median(lead for _, _, lead in members),
                "median_mb": statistics.median(size for _, size, _ in members) / 1e6,
            }
            for kind, members in kinds.items()
        }
        queued = [mark.since(idle) - (mark.issued - idle.issued) for *_, mark in self._collectives]
        return {"collectives": found, "least_host_lead_ms": 1000 * min(queued)}
