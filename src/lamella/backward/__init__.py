"""A programmable backward pass: recomputation, offload and passes at the boundaries between a model's blocks."""

from lamella.backward.adjoint import AdjointState
from lamella.backward.allocators import Allocator, PinnedPool
from lamella.backward.blocks import find_blocks
from lamella.backward.diagnosis import NonFiniteTracer, compare_gradients
from lamella.backward.events import Event
from lamella.backward.passes import Clip, Decay, Noise, Pass, Quantize, Statistics, TopK
from lamella.backward.policy import Policy
from lamella.backward.profiler import Profiler
from lamella.backward.runtime import Runtime
from lamella.backward.schedulers import Microbatched, Prefetching, Scheduler, Step
from lamella.backward.specs import pass_from_spec as pass_from_spec
from lamella.backward.store import BoundaryStore
from lamella.backward.synthetic import Decoupled, Synthetic
from lamella.backward.wrapping import Handle, wrap

__all__ = [
    "AdjointState",
    "Allocator",
    "BoundaryStore",
    "Clip",
    "Decay",
    "Decoupled",
    "Event",
    "Handle",
    "Microbatched",
    "Noise",
    "NonFiniteTracer",
    "Pass",
    "PinnedPool",
    "Policy",
    "Prefetching",
    "Profiler",
    "Quantize",
    "Runtime",
    "Scheduler",
    "Statistics",
    "Step",
    "Synthetic",
    "TopK",
    "compare_gradients",
    "find_blocks",
    "wrap",
]
