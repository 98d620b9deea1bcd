"""Whether a checker is running. With none, every annotation and collective costs one comparison with None."""

from typing import Any

checker: Any = None
