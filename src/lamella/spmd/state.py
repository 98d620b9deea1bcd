"""Whether a checker is running. With none, every annotation and collective costs one comparison with None."""

from collections.abc import Callable
from typing import Any

checker: Any = None
log: Callable[[str], None] | None = None  # set by `trace`
