# mypy: allow-untyped-defs
"""Dequantizing at the speed of a copy: a thread reads eight codes as one word, and writes their values as one."""

import triton
import triton.language as tl
from torch import Tensor

from lamella.kernels.sizes import ceil_div

TILE = {"WORDS": 512, "num_warps": 4}


@triton.jit
def _field(record, OFFSET: tl.constexpr, TYPE: tl.constexpr):
    return (record + OFFSET).to(tl.pointer_type(TYPE))


@triton.jit
def _scale(record, step, scale_values, SCALING: tl.constexpr, SIZES: tl.constexpr, GROUP_STEPS: tl.constexpr):
    scales = record + SIZES[0]
    if SCALING == "float32":
        scale = tl.load(_field(scales, 0, tl.float32) + step)
    elif SCALING == "exponent":
        scale = tl.maximum(tl.load(scales + step).to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        tl.static_assert(SCALING == "nested")
        rest = _field(scales, SIZES[1], tl.float32)
        group = (tl.load(_field(scales, SIZES[1] + 4, tl.uint32)) + step) // GROUP_STEPS
        scale = tl.load(scale_values + tl.load(scales + step).to(tl.int32)) * tl.load(rest + 2 + group) + tl.load(rest)
    return scale


@triton.jit(do_not_specialize=["count"])
def dequantize_words(
    records, values, scale_values, out, count,
    WIDTH: tl.constexpr, RECORD: tl.constexpr, SIZES: tl.constexpr, STEP: tl.constexpr, GROUP_STEPS: tl.constexpr,
    SCALING: tl.constexpr, BITS: tl.constexpr, HIGH_FIRST: tl.constexpr, E4M3: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    words = tl.program_id(0) * WORDS + tl.arange(0, WORDS)[:, None]
    # Past the end the last word is read again, which spares each load a mask.
    word, lanes = tl.minimum(words, count - 1).to(tl.uint32), tl.arange(0, 8)[None, :]
    record, at = records + (word // (WIDTH // 8)).to(tl.int64) * RECORD, word % (WIDTH // 8)
    if BITS == 4:
        codes = tl.load(_field(record, 0, tl.uint32) + at) >> (4 * (lanes ^ HIGH_FIRST)).to(tl.uint32) & 15
    else:
        codes = (tl.load(_field(record, 0, tl.int64) + at) >> 8 * lanes).to(tl.int32) & 255
    if E4M3:
        # e4m3 is the top of an fp16 number whose exponent is 8 lower. Cards before Ada have no conversion for it.
        half = ((codes & 127) << 7 | (codes & 128) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
        value = half.to(tl.float32) * 256
    else:
        value = tl.load(values + codes)
    scale = _scale(record, at // (STEP // 8), scale_values, SCALING, SIZES, GROUP_STEPS)
    tl.store(out + words.to(tl.int64) * 8 + lanes, value * scale, words < count)


def dequantize(format, weight: Tensor, out: Tensor) -> None:
    count = out.numel() // 8
    layout = format.width, format.record_bytes, tuple(format.sizes), format.step, getattr(format, "group_steps", 1)
    dequantize_words[(ceil_div(count, TILE["WORDS"]),)](
        weight, *format.tables(weight.device), out, count,
        *layout, format.scaling, format.bits, int(format.high_nibble_first), format.name == "e4m3", **TILE,
        enable_fp_fusion=False,  # A scale is rounded twice, as in the reference and in bitsandbytes.
    )  # fmt: skip
