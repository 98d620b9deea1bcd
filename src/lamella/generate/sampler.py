"""The sampler: completions from the model that trains, on its own weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lamella.errors import UserError
from lamella.generate.batching import run_batches
from lamella.generate.cache import decoding_states, is_cacheable
from lamella.generate.decoding import Decoding
from lamella.generate.graphs import StepGraphs
from lamella.generate.requests import Completion, Generation, Request, Sampling
from lamella.generate.uncached import generate_uncached
from lamella.kernels.backend import current_backend
from lamella.kernels.sizes import ceil_div
from lamella.models.modes import evaluating
from lamella.models.parts.state import Slots
from lamella.models.stretching_rope import steady_positions
from lamella.parallel import ParallelModel

# Decoding steps on a GPU between two waits for their tokens. A sequence that has ended keeps its slot until the next.
_BURST = 16


class Sampler:
    """Generates up to `slots` sequences at once on each replica. It holds no weights, and no cache between calls.

    Under fsdp a call gathers all weights once or, without `gather`, a block at a time for every token.
    """

    def __init__(
        self,
        model: ParallelModel,
        tokenizer: Any = None,
        *,
        slots: int = 64,
        gather: bool = True,
        cuda_graphs: bool = True,
    ) -> None:
        self.model, self.tokenizer, self.slots = model, tokenizer, slots
        mesh, self._stage = model.mesh, model.stages[0]
        self._gather = gather or mesh.size("fsdp") == 1
        self._is_alone = self._gather and mesh.size("tp", "cp", "pp") * mesh.size("ep") == 1
        self._is_cacheable = is_cacheable(self._stage, mesh.layout)
        self._has_generate = self._is_alone and hasattr(getattr(self._stage, "inner", None), "generate")
        self._burst = _BURST if self._is_alone and mesh.device.type == "cuda" else 1
        is_plain = self._is_alone and mesh.size("fsdp") == 1 and model._streamed is None
        self.graphs = StepGraphs(mesh.device) if cuda_graphs and is_plain and mesh.device.type == "cuda" else None

    @property
    def has_cache(self) -> bool:
        """If not, each token takes a forward pass over its whole sequence."""
        return self._is_cacheable or self._has_generate

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        on_tokens: Callable[[int, Completion], object] | None = None,
    ) -> list[Completion]:
        """A completion for each request. `on_tokens` gets a request's place and its completion whenever that grows.

        All ranks call it together. Each replica has its own requests, of which there may be none.
        """
        sampling = self._resolve_stops(sampling)
        generations = [
            Generation(request, sampling, self.tokenizer, on_tokens and partial(on_tokens, place))
            for place, request in enumerate(requests)
        ]
        length = max((len(each.prompt) + each.limit - 1 for each in generations), default=1)
        has_inputs = any(request.inputs for request in requests)
        if has_inputs and not self._has_generate:
            raise UserError("Prompts with more than text need a transformers model that is whole on each rank.")
        changes_rope = length > _steady_positions(self._stage)
        with evaluating(self.model.stages), torch.no_grad():
            if self._is_cacheable and not self._any_rank(has_inputs or changes_rope):
                self._with_cache(generations, sampling, length)
            elif self._has_generate and not any(request.images for request in requests):
                from lamella.generate.with_transformers import generate_with_transformers  # It imports transformers.

                # A model that cannot keep packed documents apart may not ignore padding either.
                slots, pads = 1 if changes_rope else self.slots, bool(self._stage.packs)
                with self.model._direct_calls(gather=True):
                    generate_with_transformers(self._stage, generations, sampling, slots, pads, self.model.mesh.device)
            else:
                generate_uncached(self.model, generations, sampling)
        return [each.completion for each in generations]

    def _with_cache(self, generations: list[Generation], sampling: Sampling, length: int) -> None:
        mesh = self.model.mesh
        multiple = mesh.size("tp")
        slots = Slots(ceil_div(max(min(self.slots, len(generations)), 1), multiple) * multiple, length)
        if self.graphs is not None:
            choice = sampling.temperature == 0, sampling.top_k, sampling.top_p
            self.graphs.begin((*choice, slots.length, current_backend()))
        with self.model._direct_calls(self._gather), decoding_states(self._stage, slots, mesh.device) as states:
            decoding = Decoding(self._stage, slots, states, sampling, mesh.device, multiple, self.graphs)
            run_batches(decoding, generations, self._burst, self._any_rank)

    def _any_rank(self, flag: bool) -> bool:
        """Among the ranks whose calls of the model must match."""
        return flag if self._is_alone else self.model.mesh.any_each([flag])[0]

    def _resolve_stops(self, sampling: Sampling) -> Sampling:
        """A special token does not show in the text, so a stop string that names one becomes a stop token."""
        tokens = set(sampling.stop_tokens)
        if sampling.stop_strings and self.tokenizer is None:
            raise UserError("Stop strings need a tokenizer. Give one, or stop tokens in their place.")
        for token, added in self.tokenizer.added_tokens_decoder.items() if sampling.stop_strings else ():
            tokens |= {token} if added.special and added.content in sampling.stop_strings else set()
        return replace(sampling, stop_tokens=tokens)


def _steady_positions(model: Any) -> float:
    """Beyond these, some RoPE scalings change with the longest sequence in a batch, which outdates the cache."""
    inner = getattr(model, "inner", None)
    return steady_positions(inner and inner.config.get_text_config())
