"""Compile Triton kernels for a GPU that is not there, exactly as the library would launch them."""

import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

TARGETS = {f"sm_{version}": ("cuda", version, 32) for version in (75, 80, 86, 89, 90, 100, 120)}
TARGETS["gfx942"] = ("hip", "gfx942", 64)
# The most that one program may have.
SHARED_KIB = {
    "sm_75": 64,
    "sm_80": 163,
    "sm_86": 99,
    "sm_89": 99,
    "sm_90": 227,
    "sm_100": 227,
    "sm_120": 99,
    "gfx942": 64,
}


class Compiled(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    threads: int
    assembly: str
    """PTX, or AMDGCN."""
    cubin: bytes | None


def compile_launches(function, *args, targets=("sm_90", "gfx942")):
    """Call the module-level `function(*args)`, with CPU tensors, once a target; its kernels compile but do not run.

    Returns each target's distinct kernels. It takes a fresh process, since Triton's interpreter is chosen on import.
    """
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="0"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(_compile, function, args, targets).result()


def _compile(function, args, targets):
    results = {}
    for target in targets:
        with compiling_for(target) as kernels:
            function(*args)
        results[target] = [describe(kernel) for kernel in kernels.values()]
    return results


@contextmanager
def compiling_for(target):
    import triton
    from triton.backends.compiler import GPUTarget

    from lamella.kernels import backend

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget(*TARGETS[target]),
        get_current_device=lambda: target,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    kernels, launch = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = launch(self, *args, warmup=True, **kwargs)
        kernels[id(kernel)] = kernel

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(backend, "_INTERPRETED", True),
        mock.patch.object(backend, "is_hopper", lambda device: target == "sm_90"),
        mock.patch.object(backend, "has_gluon", lambda device: target == "sm_90"),
        mock.patch.object(backend, "has_tensor_cores", lambda device: target != "sm_75"),
        mock.patch.object(backend, "warp_size", lambda device: TARGETS[target][2]),
        # What kernels that never ran leave in their outputs would fail these checks.
        mock.patch("lamella.kernels.loss.chunks._require"),
        backend.use_backend("triton"),
    ):
        yield kernels


def describe(kernel):
    import triton

    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        assembly, patterns = kernel.asm["ptx"], (r"REG:(\d+)", r"STACK:(\d+)")
    else:
        usage = assembly = kernel.asm["amdgcn"]
        patterns = (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
    registers, spilled = (int(re.search(pattern, usage)[1]) for pattern in patterns)
    threads = kernel.metadata.num_warps * kernel.metadata.target.warp_size
    return Compiled(kernel.name, registers, spilled, kernel.metadata.shared, threads, assembly, kernel.asm.get("cubin"))
