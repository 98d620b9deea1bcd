"""Any transformers model, on its own code, behind the decoder's calling convention."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from lamella.errors import UserError
from lamella.kernels.operators import widen
from lamella.models.parts.head import LogitSettings, LogProbs, TokenLoss, fused_head
from lamella.models.stretching_rope import rope_by_document
from lamella.seeds import derive_seed


class TransformersModel(nn.Module):
    """Runs `inner` with its own code, and holds its modules under their own names.

    `head` is "fused" if `logits` says how they come from the last hidden states and the output embedding, "own" if
    they are anything else, "score" for a classifier and None for the hidden states. `packs` says whether the model
    keeps documents apart when their positions restart.
    """

    inner: Any

    def __init__(
        self, inner: Any, head: Literal["fused", "own", "score"] | None, packs: bool, logits: LogitSettings
    ) -> None:
        super().__init__()
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({name: vars(inner)[name] for name in shared}, inner=inner)
        self.head_kind, self.packs = head, packs
        if head == "fused":
            linear = inner.get_output_embeddings()
            # Not by the model's own setter, which may tie the bias to another, as Reformer's does.
            name = next(name for name, module in inner.named_modules() if module is linear)
            inner.set_submodule(name, fused_head(linear, logits))

    def forward(
        self, inputs: Tensor, *, positions: Tensor | None = None, packed: bool = True, **head_inputs: Any
    ) -> Any:
        self.inner.training = self.training
        # A row of one document needs no mask: its padding comes last, where no real token looks.
        arguments: dict[str, Any] = {"input_ids": inputs, "use_cache": False, "return_dict": True}
        if packed and self.packs and positions is not None:
            arguments["position_ids"] = positions
        elif packed:
            refuse_documents(positions, type(self.inner).__name__)
        with rope_by_document(self.inner, arguments.get("position_ids")):
            if self.head_kind == "own":
                return score_logits(self.inner(**arguments).logits, **head_inputs)
            hidden = self.inner.base_model(**arguments)[0]
        if self.head_kind == "fused":
            return self.inner.get_output_embeddings()(hidden, **head_inputs)
        return hidden if self.head_kind is None else self.inner.score(hidden)


def refuse_documents(positions: Tensor | None, model: str) -> None:
    if positions is not None and not positions.is_meta and (positions.diff() != 1).any():
        raise UserError(
            f"{model} would let the documents of a packed row see each other. Give rows of one document each."
        )


def score_logits(
    logits: Tensor,
    targets: Tensor | None = None,
    *,
    output: Literal["loss", "log_probs"] | LogProbs = "loss",
    token_weights: Tensor | None = None,
    max_targets: int | None = None,
) -> Tensor | TokenLoss:
    """What `LanguageHead` gives, from whole logits."""
    if isinstance(output, LogProbs):
        logits, output = widen(logits) / output.temperature, "log_probs"
    if targets is None:
        return logits
    losses = F.cross_entropy(widen(logits).flatten(0, -2), targets.flatten(), reduction="none").view_as(targets)
    if output == "log_probs":
        return -losses
    return TokenLoss((losses if token_weights is None else losses * token_weights).sum(), losses.detach())


@contextmanager
def empty_parameters() -> Iterator[None]:
    """Parameters go to the meta device as they are made. Buffers stay real: no file holds RoPE's frequencies."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta), _LargeOnMeta():  # type: ignore[arg-type]
        yield


class _LargeOnMeta(TorchFunctionMode):
    """The host refuses even untouched memory beyond its size, and one tensor of DeepSeek-V3's experts is 30 GB."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.empty:
            on_meta = function(*args, **(kwargs or {}) | {"device": "meta"})
            if on_meta.nbytes > 1 << 30:
                return on_meta
        return function(*args, **kwargs or {})


def initial_weights(
    model: Any, blocks: Sequence[str], units: Sequence[str], seed: int, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """transformers' own starting values for a model on the meta device, with one unit in memory at a time.

    A unit is one of the `blocks`, or "" for all that lies outside them.
    """
    modules = dict(model.named_modules())

    def lineage(name: str) -> list[str]:
        parts = name.split(".") if name else []
        return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]

    def unit_of(name: str) -> str:
        return next((each for each in lineage(name) if each in blocks), "")

    for unit in units:
        parameters = {name: parameter for name, parameter in model.named_parameters() if unit_of(name) == unit}
        spares = {
            name: nn.Parameter(torch.full(empty.shape, torch.nan, device=device)) for name, empty in parameters.items()
        }
        for name, parameter in parameters.items():
            torch.utils.swap_tensors(parameter, spares[name])
        with torch.random.fork_rng(devices=[device] * (device.type == "cuda")), torch.no_grad():
            torch.manual_seed(derive_seed(seed, "initialise", unit))
            # A module may set its children's weights anew, so they go first.
            for name in reversed(modules):
                if unit_of(name) == unit or name in lineage(unit):
                    owner = next(modules[each] for each in lineage(name) if hasattr(modules[each], "_init_weights"))
                    owner._init_weights(modules[name])
        for name, parameter in parameters.items():
            torch.utils.swap_tensors(parameter, spares[name])
        for name in parameters:
            spare = spares.pop(name)  # Or it would lie beside the next unit's.
            if spare.isnan().any():
                raise UserError(f"transformers has no starting value for {name}. Leave --from-scratch out.")
            yield name, spare.detach()
