"""Run Gluon kernels on the CPU, for which Triton has no interpreter.

Each group of warps is a thread, and a seeded draw picks the one that goes on at each barrier. What is asynchronous on
the card happens at the worst time that it may: a load at once, a matmul or a store only when it is waited for. Shared
memory starts as NaN. So a buffer that is released too early gives a wrong result, and a missing signal is a deadlock
that raises. Layouts are ignored; the compiler checks those.
"""

import functools
import importlib.util
import itertools
import math
import random
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

# Each comes after those that it imports.
MODULES = [
    f"lamella.kernels.{name}_gluon"
    for name in (
        *("rings", "attention.tiles", "attention.forward", "attention.backward"),
        *("linear.matmul", "mlp.swiglu", "moe.grouped"),
    )
]


class Value(torch.Tensor):
    """A scalar or a tile, which like Triton's never changes in place."""

    __iadd__, __imul__ = torch.Tensor.__add__, torch.Tensor.__mul__
    type = SimpleNamespace(layout=None)

    def to(self, dtype, bitcast=False):
        if dtype == torch.uint32:
            return self.long() % 2**32
        return self.view(dtype) if bitcast else super().to(dtype)

    def split(self):
        return self.unbind(-1)


def value(x):
    return torch.as_tensor(x).as_subclass(Value)


class Constant(int):
    value = property(int)


class Pointers:
    def __init__(self, memory, offsets=0):
        self.memory, self.offsets = memory, value(offsets)

    def __add__(self, offsets):
        return Pointers(self.memory, self.offsets + offsets)

    def __sub__(self, offsets):
        return self + -offsets

    def _inside(self, mask):
        offsets, mask = torch.broadcast_tensors(self.offsets, value(mask))
        assert (offsets[mask] >= 0).all()
        return offsets[mask], mask

    def load(self, mask=True, other=0, **_):
        offsets, mask = self._inside(mask)
        values = torch.full(mask.shape, other, dtype=self.memory.dtype)
        values[mask] = self.memory[offsets]
        return value(values)

    def store(self, values, mask=True, **_):
        offsets, mask = self._inside(mask)
        self.memory[offsets] = values.to(self.memory.dtype)[mask]

    def atomic_add(self, amount, **_):
        before = self.load()
        self.store(before + amount)
        return before


class Descriptor:
    def __init__(self, base, shape, strides, block_shape, layout):
        assert base.data_ptr() % 16 == 0 and all(stride * base.itemsize % 16 == 0 for stride in strides[:-1])
        self.tensor, self.shape, self.dtype = base.detach().as_strided(shape, strides), shape, base.dtype
        self.base, self.block_shape, self.layout = base, block_shape, layout
        self.block_type = SimpleNamespace(nbytes=math.prod(block_shape) * base.itemsize)

    def overlap(self, corner, block):
        """The parts of the tensor and of the block that are each other's."""
        part = self.tensor[tuple(slice(int(at), int(at) + n) for at, n in zip(corner, self.block_shape, strict=True))]
        return part, block.data[tuple(map(slice, part.shape))]


class Shared:
    def __init__(self, data):
        self.data, self.shape = data, tuple(data.shape)

    def index(self, at):
        return Shared(self.data[int(at)])

    def slice(self, start, length, dim=0):
        return Shared(self.data.narrow(dim, start, length))

    def reshape(self, shape):
        return Shared(self.data.view(shape))

    def permute(self, order):
        return Shared(self.data.permute(order))

    def load(self, layout):
        return value(self.data.clone())

    def store(self, values):
        assert values.dtype == self.data.dtype and values.shape == self.shape
        self.data.copy_(values)


def allocate(dtype, shape, layout):
    return Shared(torch.full(shape, math.nan if dtype.is_floating_point else -1, dtype=dtype))


class Warps(threading.local):
    def __init__(self):
        self.matmuls, self.stores = [], []


class Program:
    """One program of a grid, and what Gluon's functions do in it."""

    def start(self, ids, grid):
        self.ids, self.grid, self.barriers, self.own = ids, grid, {}, Warps()
        self.draw, self.failure, self.waiting = random.Random(sum(ids)), None, {}

    def _pass_on(self):
        ready = [turn for turn, is_ready in self.waiting.items() if self.failure or is_ready()]
        if self.waiting and not ready:
            self.failure, ready = AssertionError("Deadlock: all warps wait."), list(self.waiting)
        if ready:
            del self.waiting[turn := self.draw.choice(ready)]
            turn.set()

    def _pause(self, is_ready):
        self.waiting[turn := threading.Event()] = is_ready
        self._pass_on()
        turn.wait()
        if self.failure:
            raise RuntimeError("Other warps failed.")

    def specialize(self, partitions, warps, registers):
        def run(turn, function, arguments):
            turn.wait()
            try:
                with torch.no_grad():
                    function(*arguments)
                assert not self.own.matmuls and not self.own.stores, "Work is still in flight."
            except Exception as error:
                self.failure = self.failure or error
            self._pass_on()

        self.waiting = {threading.Event(): lambda: True for _ in partitions}
        threads = [threading.Thread(target=run, args=(t, *p)) for t, p in zip(self.waiting, partitions, strict=True)]
        for thread in threads:
            thread.start()
        self._pass_on()
        for thread in threads:
            thread.join()
        if self.failure:
            raise self.failure

    def init(self, barrier, count):
        self.barriers[barrier.data.data_ptr()] = SimpleNamespace(count=count, arrived=0, bytes=0, phase=0, of=barrier)

    def _signal(self, barrier, arrivals, nbytes):
        state = self.barriers[barrier.data.data_ptr()]
        state.arrived, state.bytes = state.arrived + arrivals, state.bytes + nbytes
        assert state.arrived <= state.count and state.bytes >= 0
        if state.arrived == state.count and state.bytes == 0:
            state.arrived, state.phase = 0, 1 - state.phase
        self._pause(lambda: True)

    def arrive(self, barrier, pred=True):
        self._signal(barrier, int(pred), 0)

    def expect(self, barrier, nbytes):
        self._signal(barrier, 1, nbytes)

    def wait(self, barrier, phase):
        state, phase = self.barriers[barrier.data.data_ptr()], int(phase)
        self._pause(lambda: state.phase != phase)

    def async_load(self, descriptor, corner, barrier, block):
        block.data.zero_()
        source, target = descriptor.overlap(corner, block)
        target.copy_(source)
        self._signal(barrier, 0, -descriptor.block_type.nbytes)

    def async_store(self, descriptor, corner, block):
        self.own.stores.append(descriptor.overlap(corner, block))

    def store_wait(self, pending):
        while len(self.own.stores) > pending:
            torch.Tensor.copy_(*self.own.stores.pop(0))

    def matmul(self, a, b, total, use_acc=True, is_async=True):
        result = value(torch.full(total.shape, math.nan))
        self.own.matmuls.append(lambda: result.copy_(a.data.float() @ b.data.float() + (total if use_acc else 0)))
        return result

    def matmul_wait(self, pending, results):
        while len(self.own.matmuls) > pending:
            self.own.matmuls.pop(0)()
        return results[0] if len(results) == 1 else results


PROGRAM = Program()


class Kernel:
    def __init__(self, function):
        self.function = function

    def __call__(self, *arguments):
        return self.function(*arguments)

    def __getitem__(self, grid):
        def argument(x):
            if not isinstance(x, torch.Tensor):
                return x
            size = x.untyped_storage().nbytes() // x.itemsize - x.storage_offset()
            return Pointers(x.detach().as_strided([size], [1]))

        def launch(*arguments, **_):
            for ids in itertools.product(*map(range, grid)):
                PROGRAM.start(ids, grid)
                self.function(*map(argument, arguments))

        return launch


class Layout:
    def __init__(self, *_):
        pass

    get_default_for = classmethod(lambda cls, *_: cls())


def _binary(function):
    return lambda a, b: function(value(a), value(b))


LAYOUTS = ("Blocked", "Slice", "DotOperand", "NVMMADistributed", "NVMMAShared", "SwizzledShared")
DTYPES = ("bfloat16", "float16", "float32", "int32", "int64", "uint32")
LANGUAGE = SimpleNamespace(
    **{f"{name}Layout": Layout for name in LAYOUTS},
    **{name: getattr(torch, name) for name in (*DTYPES, "exp2", "log2", "sigmoid", "sum", "zeros_like")},
    constexpr=lambda x: Constant(x) if type(x) is int else x,
    static_range=range,
    program_id=lambda axis: value(PROGRAM.ids[axis]),
    num_programs=lambda axis: value(PROGRAM.grid[axis]),
    cdiv=lambda a, b: (a + b - 1) // b,
    minimum=_binary(torch.minimum),
    maximum=_binary(torch.maximum),
    max=torch.amax,
    where=lambda condition, a, b: torch.where(value(condition), a, b),
    join=lambda a, b: torch.stack([a, b], -1),
    arange=lambda start, end, layout: value(torch.arange(start, end)),
    zeros=lambda shape, dtype, layout: value(torch.zeros(shape, dtype=dtype)),
    full=lambda shape, x, dtype, layout: value(torch.full(shape, x, dtype=dtype)),
    convert_layout=lambda x, *_: x,
    inline_asm_elementwise=lambda text, constraints, operands, *_: torch.tanh(*operands),
    load=Pointers.load,
    store=Pointers.store,
    atomic_add=Pointers.atomic_add,
    allocate_shared_memory=allocate,
    barrier=lambda: None,
    warp_specialize=PROGRAM.specialize,
)
HOPPER = SimpleNamespace(
    mbarrier=SimpleNamespace(
        MBarrierLayout=Layout, init=PROGRAM.init, arrive=PROGRAM.arrive, expect=PROGRAM.expect, wait=PROGRAM.wait
    ),
    tma=PROGRAM,
    warpgroup_mma=PROGRAM.matmul,
    warpgroup_mma_wait=PROGRAM.matmul_wait,
    fence_async_shared=lambda: None,
)
GLUON = SimpleNamespace(
    jit=lambda function=None, **_: Kernel if function is None else Kernel(function),
    constexpr_function=lambda function: function,
    language=LANGUAGE,
)


def _as_gluon(function):
    """A function in plain Triton, as a Gluon kernel calls it."""
    scope = dict(function.fn.__globals__, tl=LANGUAGE) | _constants(function.fn.__globals__)
    for name, x in scope.items():
        if hasattr(x, "fn"):
            scope[name] = type(x.fn)(x.fn.__code__, scope, argdefs=x.fn.__defaults__)
    return scope[function.fn.__name__]


def _constants(scope):
    return {name: x.value for name, x in scope.items() if type(x).__name__ == "constexpr"}


@functools.cache
def simulated():
    """Copies of the modules in Gluon, by name, whose launches run here."""
    for needed in ("tiles_triton", "scores_triton", "mlp.swiglu_triton", "attention.scratch_triton"):
        importlib.import_module(f"lamella.kernels.{needed}")
    replaced = {
        "triton.experimental": SimpleNamespace(gluon=GLUON),
        "triton.experimental.gluon": GLUON,
        "triton.experimental.gluon.language.nvidia": SimpleNamespace(hopper=HOPPER),
        "triton.experimental.gluon.language.nvidia.hopper": HOPPER,
        "triton.experimental.gluon.nvidia.hopper": SimpleNamespace(TensorDescriptor=Descriptor),
    }
    modules = {}
    with pytest.MonkeyPatch.context() as patch:
        for name, module in replaced.items():
            patch.setitem(sys.modules, name, module)
        for name in MODULES:
            spec = importlib.util.find_spec(name)
            modules[name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            vars(module).update({key: _as_gluon(x) for key, x in vars(module).items() if hasattr(x, "fn")})
            vars(module).update(_constants(vars(module)))
            install(patch, name, module)
    return modules


def install(patch, name, module):
    package, _, last = name.rpartition(".")
    patch.setitem(sys.modules, name, module)
    patch.setattr(importlib.import_module(package), last, module, raising=False)
