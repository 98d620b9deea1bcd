"""Which of a model's weights are held in a packed format, and how they get into it and out again."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lamella.errors import UserError
from lamella.host import is_first_rank
from lamella.kernels.quant.nf4 import TABLES
from lamella.kernels.quant.packed import Packed
from lamella.models.quantized import QUANTIZED, Matrix, matrices
from lamella.options import ModelConfig, PlanConfig, UpdateConfig
from lamella.pretrained.architectures import Naming
from lamella.pretrained.quantized.published import PublishedWeights, take_method
from lamella.pretrained.source import Source
from lamella.residency import compute_device
from lamella.state.mappers import LazyTensors, Mapper, Rule
from lamella.state.saving import Transform


class Quantization:
    """For a model that is neither published in a quantized form nor given `--quantize`, it changes nothing."""

    def __init__(self, options: ModelConfig, source: Source, config: Any) -> None:
        """`config`, transformers' own, loses its `quantization_config`."""
        self._options, self._source = options, source
        self._method = take_method(config, options.model)
        self._published: PublishedWeights | None = None
        self._packed: dict[str, tuple[Packed, tuple[int, ...], bool]] = {}
        """By its name in the model: each packed weight's format, its shape, and whether its floats are transposed."""
        self._as_published: set[str] = set()

    def apply(self, model: nn.Module, naming: Naming, dtype: torch.dtype, adapted: bool) -> Naming:
        """Give the frozen weights of the empty `model` their formats, once it has its adapters."""
        options, method = self._options, self._method
        self._modules, self._dtype, self._packed, self._as_published = naming.modules, dtype, {}, set()
        if method is None and options.quantize is None:
            return naming
        if method and self._has_files:
            published = self._published = PublishedWeights(method, self._source.weights(), dtype, options.model)
            # The names are mapped once, by shapes alone.
            mapper = naming.reader(LazyTensors(list(published), published.empty))
            naming = replace(naming, reader=lambda stored: mapper)
        trains = isinstance(options, UpdateConfig)
        if method and ((trains and not adapted) or options.fp8):
            if not options.from_scratch and is_first_rank():
                reason = "--fp8 starts from floats" if options.fp8 else "All weights train"
                warnings.warn(
                    f"{options.model} is stored in {method.title}. {reason}, so they are dequantized as they load."
                    + " With --lora-rank they would stay as they are." * (not options.fp8),
                    stacklevel=1,
                )
            return naming
        found = matrices(model, naming.linears).items()
        self._choose_formats(
            {name: each for name, each in found if not (adapted and each.parameter.requires_grad)}, naming
        )
        if options.quantize and not self._packed:
            raise UserError(f"--quantize finds no frozen linear layer in the blocks of {options.model}. Leave it out.")
        return naming

    @property
    def _has_files(self) -> bool:
        """A plan does not download them."""
        is_forecast = isinstance(self._options, PlanConfig) and not any(self._source.folder.glob("*.safetensors"))
        return not (self._options.from_scratch or is_forecast)

    def _choose_formats(self, found: Mapping[str, Matrix], naming: Naming) -> None:
        choice, method, published, tp = self._options.quantize, self._method, self._published, self._options.layout.tp
        sources_of = _source_finder(published, naming) if published else lambda name: naming.modules.sources([name])
        for name, matrix in found.items():
            shape, sources = matrix.shape, sources_of(name)
            # Each rank's share of a row is whole records.
            width = shape[-1] if shape[-1] % tp else shape[-1] // tp
            if published:
                own = _common_format(published, sources, matrix, width)
            else:
                own = method.format(width) if method and all(map(method.covers, sources)) else None
            format = own
            if choice:
                asked = QUANTIZED[choice](width)
                # A published weight is quantized again only to make it smaller. Nor is one that its publisher
                # chose to spare put into the very format that it was spared.
                is_spared = own is None and method and method.format(width).name == asked.name
                format = own if is_spared or (own and own.bits <= asked.bits) else asked
            if format is None:
                continue
            self._packed[name] = format, shape, matrix.transposed
            matrix.store_as(format)
            if published and format is own:
                published.kept |= dict.fromkeys(sources, format)
                self._as_published.add(name)

    @property
    def settings(self) -> dict[str, Any]:
        return {"quantize": self._options.quantize} if self._options.quantize else {}

    @property
    def is_four_bit(self) -> bool:
        """Whether `--quantize nf4` would save nothing more."""
        return self._options.quantize == "nf4" or any(each[0].name in TABLES for each in self._packed.values())

    def stored_weights(self) -> Mapping[str, Tensor]:
        """The files' weights, with one entry for each, however many tensors a quantized one takes there."""
        return self._source.weights() if self._published is None else self._published

    def encoder(self, device: torch.device | None = None) -> Mapper:
        """From the model's weights as the files give them to those that it holds. The work is done on `device`."""

        def rule(name: str) -> Rule:
            return Rule((name,), (name,), lambda dense: [self._encode(name, dense, device)], list)

        return Mapper(*(rule(name) for name in self._packed if name not in self._as_published))

    def _encode(self, name: str, dense: Tensor, device: torch.device | None) -> Tensor:
        format, shape, transposed = self._packed[name]
        dense = dense.mT if transposed else dense
        if dense.shape != shape or not dense.is_floating_point():
            raise ValueError(f"the model needs floats of the shape {list(shape)}. Check that config.json is its own.")
        if dense.ndim > 2 or len(self._modules.sources([name])) == 1:
            return format.encode(dense, device)
        # Layers that are one weight here are quantized apart, as bitsandbytes would have them.
        apart = self._modules.inverse()({name: dense.to(device)})
        return self._modules({part: format.encode(apart[part]) for part in apart})[name]

    def from_floats(
        self, state: Mapping[str, Tensor], make: Callable[[Mapping[str, Tensor]], Iterator[tuple[str, Tensor]]]
    ) -> Iterator[tuple[str, Tensor]]:
        """The values that `make` gives for the tensors of `state` as floats, in the form that the model holds."""
        floats = dict(state)
        for name in self._packed.keys() & state.keys():
            _, shape, transposed = self._packed[name]
            empty = torch.empty((), dtype=self._dtype, device=compute_device(state[name])).expand(shape)
            floats[name] = empty.mT if transposed else empty
        for name, value in make(floats):
            yield name, self._encode(name, value, compute_device(state[name])) if name in self._packed else value

    def as_floats(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """From whole tensors as the model holds them to the floats that it computes with."""

        def read(name: str) -> Tensor:
            if name not in self._packed:
                return weights[name]
            format, _, transposed = self._packed[name]
            dense = format.reference(weights[name], self._dtype)
            return dense.mT if transposed else dense

        return LazyTensors(list(weights), read)

    def exporting(self, transform: Transform) -> Transform:
        return (lambda name, weights: transform(name, self.as_floats(weights))) if self._packed else transform


def _source_finder(published: PublishedWeights, naming: Naming) -> Callable[[str], list[str]]:
    """A mapper accepts several spellings, so the way to learn a weight's sources is to watch it being made."""
    seen: list[str] = []

    def watch(name: str) -> Tensor:
        seen.append(name)
        return published.empty(name)

    mapped = naming.reader(published)(LazyTensors(list(published), watch))

    def sources_of(name: str) -> list[str]:
        seen.clear()
        return list(seen) if name in mapped and mapped[name] is not None else []

    return sources_of


def _common_format(published: PublishedWeights, sources: list[str], matrix: Matrix, width: int) -> Packed | None:
    """The format in which these stored weights' rows are the matrix's, if there is one."""
    weights = [published.quantized[source] for source in sources if source in published.quantized]
    if len(weights) < len(sources) or sum(math.prod(each.shape) for each in weights) != math.prod(matrix.shape):
        return None
    if any((each.transposed, each.shape[-1]) != (matrix.transposed, matrix.shape[-1]) for each in weights):
        return None
    first, *others = (each.format(width) for each in weights)
    return first if all(other.key == first.key for other in others) else None
