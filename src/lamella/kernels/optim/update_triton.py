"""The optimizers' update in Triton, over a table of tensors."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamella.kernels.optim.int8_triton import BLOCK_SIZE, decode, encode
from lamella.kernels.optim.stochastic_triton import GOLDEN, random_bits, round_with
from lamella.kernels.optim.tables import FlatParameter, UpdateRule, cut_into_blocks, upload
from lamella.kernels.sizes import ceil_div

# Within 1% of the best on an H100, and a thread still gets 16 bytes where a warp has 64 lanes.
BLOCK, WARPS = 1024, 2
# With 8 elements a thread, bytes and bfloat16 values share a layout, and need not be exchanged through shared memory.
INT8_WARPS = 4
DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float64: tl.float64}
STATE_DTYPES = DTYPES | {torch.int8: tl.int8}


@triton.jit
def _pointer(address: tl.tensor, first: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = address.to(tl.pointer_type(DTYPE)) + first
    if ALIGNED:  # the compiler knows nothing of an address that it has loaded
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, bits: tl.tensor, STOCHASTIC: tl.constexpr) -> None:
    if pointers.dtype.element_ty == tl.bfloat16:
        if not STOCHASTIC:  # just under half, or half if that makes the result even
            bits = 0x7FFF + ((values.to(tl.uint32, bitcast=True) >> 16) & 1)
        tl.store(pointers, round_with(values, bits), mask)
    else:
        tl.store(pointers, values, mask)


@triton.jit
def _load_moment(
    pointers: tl.tensor, mask: tl.tensor, scales: tl.tensor, block_mask: tl.tensor, SIGNED: tl.constexpr
) -> tl.tensor:
    stored = tl.load(pointers, mask, volatile=True)
    if pointers.dtype.element_ty == tl.int8:
        values = decode(stored, tl.load(scales, block_mask), SIGNED)
    else:
        values = stored.to(tl.float32)
    return values


@triton.jit
def _store_moment(
    pointers: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    scales: tl.tensor,
    block_mask: tl.tensor,
    bits: tl.tensor,
    SIGNED: tl.constexpr,
    STOCHASTIC: tl.constexpr,
) -> None:
    if pointers.dtype.element_ty == tl.int8:
        codes, exponents = encode(values, bits, SIGNED, STOCHASTIC)
        tl.store(pointers, codes, mask)
        tl.debug_barrier()  # Several threads read each scale, and one writes it.
        tl.store(scales, exponents, block_mask)
    else:
        _store(pointers, values, mask, bits, STOCHASTIC)


@triton.jit
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    """The bias correction 1 - beta^step. Near zero the subtraction would cancel, so a series takes over."""
    series = -x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return tl.where(x > -0.125, series, 1 - tl.exp(x))


@triton.jit
def _update_block(
    row: tl.tuple,
    first: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    blocks: tl.tensor,
    block_mask: tl.tensor,
    scale: tl.tensor,
    numbers: tl.tuple,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    STATE: tl.constexpr,
    MOMENTS: tl.constexpr,
    MASTER: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    NESTEROV: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    grad_at, weight_at, mean_at, square_at, master_at, step, key, start, mean_scale_at, square_scale_at = row
    lr, shrink, coupled_decay, beta1, rest1, log1, beta2, rest2, log2, eps = numbers
    weights = _pointer(weight_at, first, WEIGHT, ALIGNED) + offsets
    masters = _pointer(master_at, first, tl.float32, ALIGNED) + offsets
    means = _pointer(mean_at, first, STATE, ALIGNED) + offsets
    squares = _pointer(square_at, first, STATE, ALIGNED) + offsets
    mean_scales = _pointer(mean_scale_at, first // BLOCK_SIZE, tl.uint8, False) + blocks
    square_scales = _pointer(square_scale_at, first // BLOCK_SIZE, tl.uint8, False) + blocks

    # Volatile, and ahead of a branch, the loads go out together. Otherwise ptxas sinks each to its first use, and
    # the program waits for memory once for each.
    grad = tl.load(_pointer(grad_at, first, GRAD, ALIGNED) + offsets, mask, volatile=True).to(tl.float32)
    weight = tl.load(masters if MASTER else weights, mask, volatile=True).to(tl.float32)
    if MOMENTS > 0:
        mean = _load_moment(means, mask, mean_scales, block_mask, SIGNED=True)
    if MOMENTS > 1:
        square = _load_moment(squares, mask, square_scales, block_mask, SIGNED=False)

    if tl.abs(scale) < float("inf"):
        # Explicit fused multiply-adds leave the compiler no choice, so aligned and masked blocks agree to the bit.
        grad = tl.fma(weight, coupled_decay, grad * scale)
        bits = random_bits(key, step, start + first, offsets)
        if MOMENTS == 2:
            mean = tl.fma(mean, beta1, grad * rest1)
            square = tl.fma(square, beta2, grad * grad * rest2)
            lr = lr / _one_minus_exp(step * log1)
            direction = mean / tl.fma(tl.sqrt(square), tl.rsqrt(_one_minus_exp(step * log2)), eps)
            _store_moment(squares, square, mask, square_scales, block_mask, (bits * GOLDEN) >> 16, False, STOCHASTIC)
        elif MOMENTS == 1:
            mean = tl.fma(mean, beta1, grad)
            direction = tl.fma(mean, beta1, grad) if NESTEROV else mean
        else:
            direction = grad
        if MOMENTS > 0:
            _store_moment(means, mean, mask, mean_scales, block_mask, bits >> 16, True, STOCHASTIC)
        weight = tl.fma(direction, -lr, weight * shrink)
        if MASTER:
            tl.store(masters, weight, mask)
        _store(weights, weight, mask, bits, STOCHASTIC and not MASTER)


@triton.jit
def update_kernel(
    owners: tl.tensor,
    spans: tl.tensor,
    slots: tl.tensor,
    grads: tl.tensor,
    scale_pointer: tl.tensor,
    numbers: tl.tuple,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    STATE: tl.constexpr,
    MOMENTS: tl.constexpr,
    MASTER: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    NESTEROV: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    owner = tl.load(owners + tl.program_id(0))
    scale = tl.full((), 1.0, tl.float32) if scale_pointer is None else tl.load(scale_pointer)
    first = (tl.program_id(0) - tl.load(spans + 2 * owner)) * BLOCK
    left = tl.load(spans + 2 * owner + 1) - first
    slot = slots + 9 * owner  # the length of a `_row`
    grad, weight, mean, square = tl.load(grads + owner), tl.load(slot), tl.load(slot + 1), tl.load(slot + 2)
    master, step = tl.load(slot + 3), tl.load(tl.load(slot + 4).to(tl.pointer_type(tl.float32)))
    key, start = tl.load(slot + 5), tl.load(slot + 6)
    row = (grad, weight, mean, square, master, step, key, start, tl.load(slot + 7), tl.load(slot + 8))
    if (left >= BLOCK) & (((grad | weight | mean | square | master) & 15) == 0):
        _update_block(
            row, first, tl.arange(0, BLOCK), None, tl.arange(0, BLOCK // BLOCK_SIZE), None, scale, numbers,
            WEIGHT, GRAD, STATE, MOMENTS, MASTER, STOCHASTIC, NESTEROV, ALIGNED=True,
        )  # fmt: skip
    else:
        # In quarters, or the scalar accesses of this rare path would set the register count for all.
        done = 0
        while done < tl.minimum(left, BLOCK):
            offsets = done + tl.arange(0, BLOCK // 4)
            blocks = done // BLOCK_SIZE + tl.arange(0, BLOCK // 4 // BLOCK_SIZE)
            _update_block(
                row, first, offsets, offsets < left, blocks, blocks < left // BLOCK_SIZE, scale, numbers,
                WEIGHT, GRAD, STATE, MOMENTS, MASTER, STOCHASTIC, NESTEROV, ALIGNED=False,
            )  # fmt: skip
            done += BLOCK // 4


@triton.jit(do_not_specialize=["size"])
def count_kernel(addresses: tl.tensor, scale_pointer: tl.tensor, size: tl.int32, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < size
    steps = tl.load(addresses + index, mask, 0).to(tl.pointer_type(tl.float32))
    scale = tl.full((), 1.0, tl.float32) if scale_pointer is None else tl.load(scale_pointer)
    if tl.abs(scale) < float("inf"):
        tl.store(steps, tl.load(steps, mask) + 1, mask)


def count(addresses: Tensor, scale: Tensor | None) -> None:
    # One warp, with an element or more for each lane: a second reader of a count would race with its writer.
    with torch.cuda.device_of(addresses):
        count_kernel[(ceil_div(len(addresses), 64),)](addresses, scale, len(addresses), 64, num_warps=1)


def _row(slot: FlatParameter) -> list[int]:
    mean, square, *_ = *slot.moments, None, None
    tensors = (slot.weight, mean, square, slot.master, slot.step)
    scales = [*map(Tensor.data_ptr, slot.scales), 0, 0][:2]
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors] + [slot.key, slot.start, *scales]


def _decay_terms(beta: float) -> tuple[float, float, float]:
    """Worked out in double precision: 1 - 0.999 has five digits in float32."""
    return beta, 1 - beta, math.log(max(beta, 1e-30))


class Table:
    """The addresses of a batch. Only those of the gradients change from step to step."""

    def __init__(self, slots: Sequence[FlatParameter]) -> None:
        self.example, self.block = slots[0], BLOCK
        device = self.example.weight.device
        self.blocks = cut_into_blocks(tuple(slot.weight.numel() for slot in slots), self.block, device)
        self.slots = upload([_row(slot) for slot in slots], device)
        self.addresses: list[int] = []

    def locate(self, grads: Sequence[Tensor]) -> None:
        addresses = list(map(Tensor.data_ptr, grads))
        if addresses != self.addresses:
            self.addresses, self.grads = addresses, upload(addresses, self.slots.device)

    def launch(self, grad_dtype: torch.dtype, scale: Tensor | None, rule: UpdateRule) -> None:
        weight, moments, master, *_ = self.example
        decay = (1 - rule.lr * rule.weight_decay, 0.0) if rule.decoupled else (1.0, rule.weight_decay)
        numbers = (rule.lr, *decay, *_decay_terms(rule.beta1), *_decay_terms(rule.beta2), rule.eps)
        with torch.cuda.device_of(weight):
            update_kernel[(self.blocks.owners.numel(),)](
                *self.blocks,
                self.slots,
                self.grads,
                scale,
                numbers,
                WEIGHT=DTYPES[weight.dtype],
                GRAD=DTYPES[grad_dtype],
                STATE=STATE_DTYPES[moments[0].dtype if moments else weight.dtype],
                MOMENTS=len(moments),
                MASTER=master is not None,
                STOCHASTIC=rule.stochastic,
                NESTEROV=rule.nesterov,
                BLOCK=self.block,
                num_warps=INT8_WARPS if self.example.scales else WARPS,
            )
