"""The options of `lamella check`. Nothing here imports torch."""

from pydantic import Field

from lamella.loop.config import JobConfig


class CheckConfig(JobConfig):
    """Check that a layout gives the gradient of one process: by types, then on local ranks."""

    data: list[str] = Field(default=[])
    """Files, or your own data set as file.py:name. A language model can do without, and gets random tokens."""
