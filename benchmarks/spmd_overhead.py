"""What type checking adds to a small transformer's step, beside the spmd_types package.

    pip install spmd_types==0.3.1
    python benchmarks/spmd_overhead.py

One process plays a rank of a fake tensor-parallel group. The model is the same text for both libraries, and the cases
take turns in random order, so that they meet the same machine. Each time is the least CPU time of any round.
"""

import argparse
import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType

import spmd_types
import spmd_types.checker
import torch
import torch.nn.functional as F
from torch import nn

from lamella import spmd

HEAD_DIM, VOCABULARY, RANKS = 16, 256, 2


def build_step(
    library: ModuleType, tp: torch.distributed.ProcessGroup, width: int, layers: int, annotate: bool = True
) -> Callable[[], None]:
    I, P, R, S = library.I, library.P, library.R, library.S
    torch.manual_seed(0)
    parameters = []

    def weight(type_: object, *shape: int) -> nn.Parameter:
        parameters.append(library.assert_type(nn.Parameter(0.02 * torch.randn(shape)), {tp: type_}))
        return parameters[-1]

    own = width // RANKS
    shapes = [
        (I, width),
        (S(0), 3 * own, width),
        (S(1), width, own),
        (I, width),
        (S(0), 4 * own, width),
        (S(1), width, 4 * own),
    ]
    blocks = [[weight(*shape) for shape in shapes] for _ in range(layers)]
    embedding, head = weight(I, VOCABULARY, width), weight(I, VOCABULARY, width)
    ids = torch.randint(VOCABULARY, (2, 32))

    def enter(x: torch.Tensor, norm: torch.Tensor) -> torch.Tensor:
        return library.convert(F.rms_norm(x, (width,), norm), tp, src=I, dst=R)

    def leave(y: torch.Tensor) -> torch.Tensor:
        y = library.all_reduce(y, tp, src=P, dst=I)
        return library.assert_type(y, {tp: I}) if annotate else y

    def attend(qkv: torch.Tensor) -> torch.Tensor:
        q, k, v = qkv.view(2, 32, -1, 3, HEAD_DIM).transpose(1, 2).unbind(3)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    if annotate:
        # The global mode of spmd_types refuses to split a sharded dimension into heads, so both check this locally.
        attend = library.local_map(out_types={tp: S(2)})(attend)

    def step() -> None:
        x = F.embedding(library.assert_type(ids, {tp: I}) if annotate else ids, embedding)
        for norm, qkv, out, mlp_norm, up, down in blocks:
            x = x + leave(F.linear(attend(F.linear(enter(x, norm), qkv)), out))
            x = x + leave(F.linear(F.gelu(F.linear(enter(x, mlp_norm), up)), down))
        F.cross_entropy(F.linear(x, head).flatten(0, 1), ids.flatten()).backward()
        for parameter in parameters:
            parameter.grad = None

    return step


def time_steps(step: Callable[[], None], context: AbstractContextManager, steps: int = 5) -> float:
    with context:
        step()
        start = time.process_time()
        for _ in range(steps):
            step()
        return (time.process_time() - start) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with spmd.fake_mesh(tp=RANKS) as mesh, spmd_types.set_current_mesh(mesh):
        sizes = (mesh.get_group(), options.width, options.layers)
        cases = {"lamella, no annotations": (build_step(spmd, *sizes, annotate=False), nullcontext)}
        for name, library in (("lamella", spmd), ("spmd_types", spmd_types)):
            check = library.checker.typecheck
            cases[f"{name}, off"] = (build_step(library, *sizes), nullcontext)
            cases[f"{name}, local"] = (build_step(library, *sizes), lambda check=check: check(local=True))
            cases[f"{name}, global"] = (build_step(library, *sizes), lambda check=check: check(local=False))
        times: dict[str, list[float]] = {name: [] for name in cases}
        for _ in range(options.rounds):
            for name, (step, context) in random.sample(list(cases.items()), len(cases)):
                times[name].append(time_steps(step, context()))
    fastest = {name: min(found) for name, found in times.items()}
    print(f"torch {torch.__version__}, {options.layers} layers of width {options.width}")
    for name, seconds in fastest.items():
        unchecked = fastest[f"{name.split(',')[0]}, off"]
        print(f"{name:26}{seconds * 1e3:8.2f} ms{seconds / unchecked:7.2f} times its own unchecked step")


if __name__ == "__main__":
    main()
