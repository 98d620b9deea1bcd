"""Run a function on real gloo ranks."""

import multiprocessing
import os
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

# Ranks forked from a server that has these loaded start in a fraction of a second.
multiprocessing.set_forkserver_preload(
    [
        "torch",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        # It imports torchao where that is installed, which starts CUDA, and no fork could then use the GPU.
        *([] if torch.cuda.is_available() else ["transformers.modeling_utils"]),
        "transformers.models.auto.tokenization_auto",
        "pytest",
    ]
)


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def living_ranks():
    """Those of `launch`. Earlier tests may have left other children, such as the workers of a data loader."""
    return [child for child in multiprocessing.active_children() if child.name.startswith("rank ")]


def _rank_main(rank, world_size, folder, environment, function, args):
    os.environ.clear()  # It is the server's, and so that of whichever test first needed one.
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world_size, timeout=timedelta(minutes=5)
    )
    torch.save(function(*args), Path(folder, f"{rank}.pt"))
    dist.barrier()
    dist.destroy_process_group()


def run_ranks(world_size, function, *args):
    """Call the module-level `function(*args)` on each rank of a new default group; return the results by rank."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = (world_size, folder, dict(os.environ), function, args)
        mp.start_processes(_rank_main, arguments, nprocs=world_size, start_method="forkserver")
        return [torch.load(Path(folder, f"{rank}.pt"), weights_only=False) for rank in range(world_size)]
