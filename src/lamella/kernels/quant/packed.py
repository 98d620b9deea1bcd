"""Frozen weights that are stored in a few bits, and dequantized for each matmul.

A weight `[..., outputs, inputs]` is one tensor of bytes, `[..., outputs, bytes]`. A row is made of records, and a
record holds the codes of `width` inputs and then all that scales them. So rows can be joined, interleaved and sharded
like those of a dense weight, and a row can be cut between its records.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamella.errors import UserError
from lamella.kernels.backend import wants_triton
from lamella.kernels.linear.format import LowRank, WeightFormat
from lamella.kernels.linear.waves import multiply_in_waves
from lamella.kernels.operators import operator
from lamella.kernels.sizes import ceil_div

# The kernel takes this many codes at a time, which must share a scale.
WORD = 8
# Weights that are encoded at a time. Each takes about 16 bytes meanwhile.
_CHUNK = 1 << 23
# An operator takes no objects, so it is told its format's key.
FORMAT_OF_KEY: dict[str, "Packed"] = {}


class Packed(WeightFormat):
    """A weight is its code's entry in `values`, times the scale of its block. Here the scales are stored in fp32."""

    packed = True
    values: tuple[float, ...]
    """What the 16 or the 256 codes stand for."""
    high_nibble_first = False
    scaling = "float32"
    """How the kernel reads the scales: `float32`, `exponent` or `nested`."""

    def __init__(self, width: int, block: int) -> None:
        if width % 2:
            raise UserError(f"{self.name} cannot hold a layer, or a shard of one, with {width} inputs: it is odd.")
        self.width, self.block = width, block
        self.bits = 4 if len(self.values) == 16 else 8
        self.step = math.gcd(width, block)
        """How many codes share a stored scale. A block that runs on into the next record is stored in both."""
        self.sizes = [ceil_div(size, 4) * 4 for size in (width * self.bits // 8, *self._scale_bytes())]
        """Of a record's fields."""
        self.record_bytes = ceil_div(sum(self.sizes), 16) * 16
        self.key = f"{self.name} {self.scaling} {width} {block}"
        FORMAT_OF_KEY.setdefault(self.key, self)

    def _scale_bytes(self) -> list[int]:
        return [4 * self.width // self.step]

    def _scales(self, *fields: Tensor) -> Tensor:
        """In fp32, `[records, width / step]`."""
        return fields[0].view(torch.float32)

    def encode(self, weight: Tensor, device: torch.device | None = None) -> Tensor:
        """Quantize a weight of floats, a piece at a time on `device`."""
        codes, scales = [], []
        for blocks, length in self._blocks(weight, device):
            found, scale = self._encode_blocks(blocks)
            found = found.flatten()[:length]
            if self.bits == 4:
                first, second = found.view(-1, 2).unbind(1)
                found = first << 4 | second if self.high_nibble_first else second << 4 | first
            codes.append(found)
            scales.append(scale)
        return self.pack_flat(weight.shape, torch.cat(codes), torch.cat(scales))

    def _encode_blocks(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """A code for each element of `[blocks, block]`, and a scale for each block."""
        raise NotImplementedError

    def pack_flat(self, shape: Sequence[int], codes: Tensor, scales: Tensor) -> Tensor:
        """From the bytes of the codes, and a scale for each block of the flattened weight."""
        return self.pack(shape, codes, self.per_step(scales, shape))

    def stored_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return *shape[:-1], shape[-1] // self.width * self.record_bytes

    def shape(self, weight: Tensor) -> tuple[int, ...]:
        return *weight.shape[:-1], weight.shape[-1] // self.record_bytes * self.width

    def pack(self, shape: Sequence[int], *fields: Tensor) -> Tensor:
        """From the codes and the scales of a weight of this shape, each with an equal share for each record."""
        records = fields[0].new_zeros(math.prod(shape) // self.width, self.record_bytes, dtype=torch.uint8)
        for field, place in zip(fields, self._fields(records), strict=True):
            data = field.contiguous().view(torch.uint8).view(len(records), -1)
            place[:, : data.shape[1]] = data
        return records.view(self.stored_shape(shape))

    def per_step(self, per_block: Tensor, shape: Sequence[int]) -> Tensor:
        """From one entry for each block of the flattened weight to one for each `step` of it."""
        return per_block.flatten().repeat_interleave(self.block // self.step)[: math.prod(shape) // self.step]

    def _fields(self, records: Tensor) -> Sequence[Tensor]:
        return records[:, : sum(self.sizes)].split(self.sizes, dim=1)

    def _blocks(self, weight: Tensor, device: torch.device | None) -> Iterator[tuple[Tensor, int]]:
        """The flattened weight in pieces `[blocks, block]` of fp32, each with its length before padding."""
        row = weight[0].numel()
        whole_blocks = self.block // math.gcd(row, self.block)
        for piece in weight.detach().split(ceil_div(_CHUNK, row * whole_blocks) * whole_blocks):
            flat = piece.to(device).float().flatten()
            yield F.pad(flat, (0, -len(flat) % self.block)).view(-1, self.block), len(flat)

    def reference(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        records = weight.reshape(-1, self.record_bytes)
        out = records.new_empty(len(records), self.width // self.step, self.step, dtype=dtype)
        table, count = _byte_table(self.values, self.high_nibble_first, weight.device), ceil_div(_CHUNK, self.width)
        for piece, place in zip(records.split(count), out.split(count), strict=True):
            codes, *scales = self._fields(piece)
            values = table.index_select(0, codes[:, : self.width * self.bits // 8].int().flatten())
            place.copy_(values.view(torch.float32).view(place.shape).mul_(self._scales(*scales).unsqueeze(2)))
        return out.view(self.shape(weight))

    def tables(self, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """For the kernel: the codes' values, and those of the scales' codes."""
        return on_device(self.values, device), None

    def check(self, weight: Tensor, x: Tensor | None = None) -> None:
        if x is not None and not x.is_floating_point():
            raise UserError(f"This model casts activations to its weights' dtype, so they cannot be in {self.name}.")

    def dequantize(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return _dequantize(weight, self.key, dtype)

    def forward(self, x: Tensor, weight: Tensor, trains: bool, low_rank: LowRank | None = None) -> list[Tensor]:
        return [_packed_linear(x, weight, self.key, False, *low_rank or (None, None))]

    def backward(
        self, grad: Tensor, weight: Tensor, kept: list[Tensor], for_x: bool, low_rank: LowRank | None = None
    ) -> tuple[Any, Any]:
        return _packed_linear(grad, weight, self.key, True, *low_rank or (None, None)) if for_x else None, None

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), vars(self))


def _restore(kind: type[Packed], state: dict[str, Any]) -> Packed:
    """A format that arrives in another process has to be known by its key there too."""
    format = object.__new__(kind)
    vars(format).update(state)
    return FORMAT_OF_KEY.setdefault(format.key, format)


@cache
def on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


def nearest(x: Tensor, values: tuple[float, ...]) -> Tensor:
    """The index of each element's nearest among `values`, as bytes."""
    table, order = on_device(values, x.device).sort(stable=True)
    places = torch.bucketize(x, (table[1:] + table[:-1]) / 2, out_int32=True)
    return places.to(torch.uint8) if values == tuple(sorted(values)) else order.to(torch.uint8)[places]


@cache
def _byte_table(values: tuple[float, ...], high_nibble_first: bool, device: torch.device) -> Tensor:
    """What each byte stands for. Two floats are one entry, so that they take one look-up."""
    table = on_device(values, device)
    if len(values) == 256:
        return table
    pairs = torch.cartesian_prod(table, table)
    return (pairs if high_nibble_first else pairs.flip(1)).contiguous().view(torch.int64).flatten()


def _new_weight(weight: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    return weight.new_empty(FORMAT_OF_KEY[key].shape(weight), dtype=dtype)


def dequantized(weight: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    """For use inside an operator."""
    format = FORMAT_OF_KEY[key]
    if format.step % WORD or dtype == torch.float64 or not wants_triton(weight):
        return format.reference(weight, dtype)
    from lamella.kernels.quant import packed_triton

    out = _new_weight(weight, key, dtype)
    packed_triton.dequantize(format, weight.contiguous(), out)
    return out


@operator(_new_weight)
def _dequantize(weight: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    return dequantized(weight, key, dtype)


def _new_output(x: Tensor, weight: Tensor, key: str, backward: bool, *low_rank: Any) -> Tensor:
    return x.new_empty(x.shape[0], FORMAT_OF_KEY[key].shape(weight)[backward])


# One operator: a compiler would see that both passes dequantize the same weight, and keep it from one to the other.
@operator(_new_output)
def _packed_linear(
    x: Tensor, weight: Tensor, key: str, backward: bool, narrow: Tensor | None, factor: Tensor | None
) -> Tensor:
    """`x @ weight.T`, or for the backward pass `x @ weight`, plus `narrow @ factor`."""
    dense = dequantized(weight, key, x.dtype)
    dense = dense.T if backward else dense
    if narrow is None or factor is None:
        return multiply_in_waves(x, dense)
    return torch.mm(narrow, factor, out=x.new_empty(len(x), len(dense))).addmm_(x, dense.T)
