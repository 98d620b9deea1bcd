"""Finds out why a job of several ranks failed."""

import re
from collections.abc import Sequence

import torch.distributed as dist

_TRANSPORT_ERROR = re.compile(r"gloo/transport|Connection (closed|reset) by peer|Timed out waiting \d+ms")


class RankFailure(RuntimeError):
    """This rank cannot go on because another one failed, died or hangs."""


def is_consequence(error: BaseException) -> bool:
    """Whether an error only says that communication broke down, which has its cause on another rank."""
    return isinstance(error, RankFailure | dist.DistError) or bool(
        isinstance(error, RuntimeError) and _TRANSPORT_ERROR.search(str(error))
    )


def name_ranks(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank{'s' * (len(ranks) > 1)} {listed}"
