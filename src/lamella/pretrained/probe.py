"""Finds out by experiment which shortcuts and swaps are exact for a transformers model's code."""

import copy
import inspect
import math
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lamella.backward.blocks import find_blocks
from lamella.errors import UserError, first_line
from lamella.models.parts.head import Head, LogitSettings
from lamella.models.swaps.chain import ChainedModel
from lamella.models.swaps.table import possible_swaps

_TOKENS, _FIRST_DOCUMENT, _VOCABULARY = 12, 5, 64
_WINDOW, _WIDTH = 3, 64
_MLP_WIDTHS = re.compile(r"\w*intermediate_size\w*")
_LOGIT_SCALES = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
_LOGIT_CAPS = ("final_logit_softcapping", "logits_soft_cap")
_CHUNK_SIZES = re.compile(r"attention_chunk_size|index\w*_block_size|\w*compress(ion|_rat\w+)")
_POSITIONS = torch.cat([torch.arange(_FIRST_DOCUMENT), torch.arange(_TOKENS - _FIRST_DOCUMENT)])[None]
# Rounding moves the logits by a millionth of their size, and a leak between documents by a tenth.
_TOLERANCE = 1e-4
# Logits this large show a soft cap. They also magnify rounding in the gradients.
_HEAD_GAIN, _GRADIENT_TOLERANCE = 30, 1e-3


@dataclass(frozen=True)
class Findings:
    packs: bool = False
    """Restarting the positions keeps documents apart, once the swaps are made."""
    logits: LogitSettings | None = None
    """How they follow from the last hidden states and the output embedding. None: in some other way."""
    swaps: frozenset[str] = frozenset()
    """The kinds of part that give the output and the gradient of the code that they replace."""
    rejected: frozenset[str] = frozenset()
    called: set[tuple[str, str]] | None = None
    """The layers that are called, as the class of their parent and their name in it. Others only lend their weight."""
    failure: str | None = None
    """Why the model could not be tried, in which case no shortcut is taken."""


def probe_configs(config: Any) -> Iterator[Any]:
    """Copies to try in turn, the quickest first. A window is shrunk so that it shows within the probe's few tokens."""
    text = config.get_text_config()
    widths = [name for name in vars(text) if _MLP_WIDTHS.fullmatch(name)]
    # Where the heads' size follows from the hidden size, so may much else.
    has_own_heads = (vars(text).get("head_dim") or vars(text).get("v_head_dim")) and not any(
        "mamba" in name for name in vars(text)
    )
    for names in dict.fromkeys([(*widths, *["hidden_size"] * bool(has_own_heads)), ()]):
        smaller = copy.deepcopy(config)
        for name, limit in (dict.fromkeys(names, _WIDTH) | {"sliding_window": _WINDOW}).items():
            if isinstance(size := vars(smaller.get_text_config()).get(name), int) and size > limit:
                setattr(smaller.get_text_config(), name, limit)
        if _logit_scales(smaller) == _logit_scales(config):  # MiniCPM3's follows from the hidden size.
            yield smaller


def _logit_scales(config: Any) -> list[float]:
    return [value for name in _LOGIT_SCALES if (value := getattr(config.get_text_config(), name, None))]


def probe(model: Any) -> Findings:
    """Try a few tokens on the CPU. `model` is an fp32 language model on the meta device, and is used up."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randperm(min(_VOCABULARY, model.config.get_text_config().vocab_size), generator=generator)
    row = ids[None, :_TOKENS]
    with reference_functions(model), torch.no_grad():
        try:
            model.eval().set_experts_implementation("eager")  # Grouped matmuls refuse overlapping rows.
            _fill(model, generator)
            _skip_repeats(find_blocks(model).values(), getattr(model.config.get_text_config(), "layer_types", None))
            with _watching_calls(model) as called:
                whole, start, rest = (_logits(model, x) for x in (row, *row.tensor_split([_FIRST_DOCUMENT], 1)))
            if not whole.isfinite().all():
                raise FloatingPointError("its logits are not finite")
        except Exception as error:  # Any model may fail in its own way.
            return Findings(failure=first_line(error))
        if not _agree(whole[:, :_FIRST_DOCUMENT], start):
            raise UserError(
                f"With this config, {type(model).__name__} lets a token see later ones, so it is no causal language "
                "model. Give one that is, or pass a module and a task of your own to lamella.Trainer."
            )
        apart = torch.cat([start, rest], 1)
        packs = _packs(model, row, apart)
        return _with_swaps(Findings(packs, _logit_settings(model, row), called=called), model, row, apart)


@contextmanager
def reference_functions(model: nn.Module) -> Iterator[None]:
    """Meanwhile transformers runs its PyTorch functions, not the GPU kernels of whatever is installed."""
    files = {sys.modules[kind.__module__] for module in model.modules() for kind in type(module).__mro__}
    with ExitStack() as stack:
        for file in (each for each in files if each.__name__.startswith("transformers.models.")):
            for name, value in list(vars(file).items()):
                inner = value
                if isinstance(value, nn.Module):  # as the package `kernels` wraps a function
                    inner = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
                if inspect.isfunction(inner) and inner.__code__.co_filename.endswith("hub_kernels.py"):
                    stack.callback(setattr, file, name, value)
                    setattr(file, name, inspect.unwrap(inner))
        yield


def _fill(model: Any, generator: torch.Generator) -> None:
    """Give the model its weights in a few megabytes: each weight's rows are overlapping runs of one vector."""
    output, bias = (getattr(model.get_output_embeddings(), name, None) for name in ("weight", "bias"))
    tables = {model.get_input_embeddings().weight, output, bias}
    for parameter in model.parameters():
        shape = list(parameter.shape)
        if parameter in tables:
            shape[0] = min(shape[0], _VOCABULARY)
        noise = torch.randn(sum(shape) + 1, generator=generator)
        if len(shape) < 2:
            noise = 1 + noise / 10
        else:
            noise *= (_HEAD_GAIN if parameter is output else 1) / math.sqrt(max(shape[-2:]))
        # Only the vectors' gradients are compared. They are small, and the backward pass of every part bears on them.
        torch.utils.swap_tensors(parameter, nn.Parameter(noise.as_strided(shape, [1] * len(shape)), len(shape) == 1))
    for table in model.modules():
        if isinstance(table, nn.Embedding) and len(table.weight) < table.num_embeddings:
            # A model may look up tokens of its own, or count its positions from the padding's.
            table.padding_idx = table.padding_idx and table.padding_idx % len(table.weight)
            table.register_forward_pre_hook(lambda table, args: tuple(ids % len(table.weight) for ids in args))


def _skip_repeats(blocks: Iterable[nn.Module], layer_types: list[str] | None) -> None:
    """Only the first block of each kind runs. The others hand on the latest output."""
    seen = set()
    latest: dict[str, Any] = {}
    for index, block in enumerate(blocks):
        switches = [value for module in block.modules() for value in vars(module).values() if isinstance(value, bool)]
        kind = (*map(type, block.modules()), *switches, *(layer_types or [])[index : index + 1])
        if kind in seen:
            block.forward = lambda *args, **kwargs: latest["output"]  # type: ignore[method-assign]
        else:
            block.register_forward_hook(lambda module, args, output: latest.update(output=output))
        seen.add(kind)


@contextmanager
def _watching_calls(model: nn.Module) -> Iterator[set[tuple[str, str]]]:
    """Only for a while, since a swap takes no shortcut past a layer with a hook, and its shortcuts must be tried."""
    called: set[tuple[str, str]] = set()
    with ExitStack() as hooks:
        for parent in model.modules():
            for name, child in parent.named_children():
                place = (type(parent).__name__, name)
                hooks.enter_context(child.register_forward_pre_hook(lambda *_, place=place: called.add(place)))
        yield called


def _logits(model: Any, ids: Tensor, **arguments: Any) -> Tensor:
    return model(input_ids=ids, use_cache=False, return_dict=True, **arguments).logits


def _agree(first: Tensor, second: Tensor, tolerance: float = _TOLERANCE) -> bool:
    return first.shape == second.shape and bool((first - second).abs().max() <= tolerance * second.abs().max())


def _packs(model: Any, row: Tensor, apart: Tensor) -> bool:
    try:
        return _agree(_logits(model, row, position_ids=_POSITIONS), apart) and not _is_chunked(model)
    except (TypeError, ValueError):  # It takes no positions.
        return False


def _logit_settings(model: Any, row: Tensor) -> LogitSettings | None:
    """The config says what they may be, and the logits whether they are."""
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    if type(head) is not nn.Linear or model.base_model is model:
        return None
    hidden = model.base_model(input_ids=row, use_cache=False, return_dict=True)[0]
    if hidden.shape[-1] != head.in_features:
        return None
    scales = _logit_scales(model.config)
    cap = next(filter(None, (getattr(config, name, None) for name in _LOGIT_CAPS)), None)
    # At their full number, since a model may cut or mask logits beyond the probe's few.
    with head.register_forward_hook(lambda _, args, few: few[..., torch.arange(head.out_features) % few.shape[-1]]):
        plain, logits = head(hidden), _logits(model, row)
    candidates = [*(LogitSettings(each, cap) for each in (1.0, *scales, *(1 / x for x in scales))), LogitSettings()]
    return next((each for each in candidates if _agree(each.apply(plain), logits)), None)


def _with_swaps(found: Findings, model: Any, row: Tensor, apart: Tensor) -> Findings:
    """Try all kinds of swap together, and if that fails each alone."""
    kinds = frozenset(swap.kind for swap in possible_swaps(find_blocks(model).values()).values())
    if not kinds or found.logits is None:
        return found
    settings = found.logits

    def swapped(kinds: Collection[str]) -> ChainedModel | None:
        try:
            # The copy shares the weights, whose overlapping rows a clone would write out in full.
            twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
            chained = ChainedModel(twin, kinds, Head(), settings, packs=True)
            logits, gradient = _differentiate(chained, lambda: chained(row))
        except Exception:  # Any model may fail in its own way.
            return None
        return chained if _agree(logits, expected[0]) and _agree(gradient, expected[1], _GRADIENT_TOLERANCE) else None

    try:
        expected = _differentiate(model, lambda: _logits(model, row))
    except Exception:  # Any model may fail in its own way.
        return replace(found, rejected=kinds)
    chained, exact = swapped(kinds), kinds
    if chained is None:
        exact = frozenset(kind for kind in kinds if swapped([kind]))
        if not exact or (chained := swapped(exact)) is None:
            return replace(found, rejected=kinds)
    packs = _agree(chained(row, positions=_POSITIONS), apart) and not _is_chunked(model)
    return replace(found, packs=packs, swaps=exact, rejected=kinds - exact)


def _is_chunked(model: Any) -> bool:
    """Chunks, and blocks of pooled keys, begin at fixed places in a row, further apart than the probe is long."""
    return any(value and _CHUNK_SIZES.fullmatch(name) for name, value in vars(model.config.get_text_config()).items())


@torch.enable_grad()
def _differentiate(model: nn.Module, run: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    logits = run()
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    vectors = [parameter for _, parameter in sorted(model.named_parameters()) if parameter.requires_grad]
    if not vectors:
        return logits, logits
    return logits, torch.cat(torch.autograd.grad(logits, vectors, weights, materialize_grads=True))
