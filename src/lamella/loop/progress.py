"""The progress display on stderr, and the peak speeds that MFU is measured against."""

import re
import sys
from collections import deque
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any, Self

import torch
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

_SECONDS_BETWEEN_LINES = 10
_PACE_WINDOW = 100
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_FIELDS: dict[str, Callable[[float], str]] = {
    "loss": "loss {:.4f}".format,
    "eval_loss": "held-out {:.4f}".format,
    "tokens_per_s": "{:,.0f} tokens/s".format,
    "mfu": "MFU {:.1%}".format,
    "peak_bytes": lambda size: f"{size / 2**30:.1f} GiB",
}

# Nominal dense TFLOP/s as (16-bit, TF32, fp32), by the words in a card's name. The first match counts.
_PEAK_TFLOPS = {
    "H100 PCIe": (756, 378, 51),
    "H100 NVL": (835, 417, 60),
    "H100": (989, 495, 67),
    "H200 NVL": (835, 417, 60),
    "H200": (989, 495, 67),
    "GH200": (989, 495, 67),
    "B200": (2250, 1100, 75),
    "A100": (312, 156, 19.5),
    "A40": (150, 75, 37.4),
    "L40S": (362, 183, 91.6),
    "L4": (121, 60, 30.3),
    "RTX 4090": (165, 82.6, 82.6),
    "RTX 3090": (71, 35.6, 35.6),
    "MI300X": (1307, 654, 163),
    "MI325X": (1307, 654, 163),
}
# These share a name with a card above, but not its speed.
_VARIANTS = {"MIG", "Laptop", "Ti", "D"}


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """The FLOP/s of matrix products in `dtype` that `device` is rated for; None for a CPU or an unknown card."""
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return None
    words = set(re.split(r"[\s-]+", torch.cuda.get_device_name(device)))
    for card, (half, tf32, fp32) in _PEAK_TFLOPS.items():
        if words.issuperset(card.split()) and not words & _VARIANTS:
            single = tf32 if torch.backends.cuda.matmul.fp32_precision == "tf32" else fp32
            return 1e12 * (single if dtype == torch.float32 else half)
    return None


class Progress:
    """A live bar on a terminal; elsewhere a plain line every ten seconds, at each evaluation and at both ends.

    `first_step` is the first step that will run, counted from 1. Nothing is shown unless `enabled`.
    """

    def __init__(self, total_steps: int, first_step: int = 1, enabled: bool = True) -> None:
        self._total_steps = total_steps
        self._enabled = enabled
        self._latest: dict[str, Any] = {"step": first_step - 1}
        # The pace is taken between records, so the first step's compilation does not count.
        self._arrivals: deque[tuple[int, float]] = deque(maxlen=_PACE_WINDOW)
        self._next_line_at = 0.0
        self._live: Live | None = None

    def __enter__(self) -> Self:
        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        if self._enabled and console.is_interactive:
            self._status = self._describe()
            # Rich would send stdout to its console, which is stderr: right only if both are the terminal.
            self._live = Live(console=console, get_renderable=self._render, redirect_stdout=sys.stdout.isatty())
            self._live.start(refresh=True)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def update(self, record: Mapping[str, Any]) -> None:
        """Show a line of metrics.jsonl."""
        if not self._enabled:
            return
        now, step = monotonic(), record["step"]
        if step > self._latest["step"]:
            self._arrivals.append((step, now))
        self._latest.update(record)
        self._status = self._describe()
        if not self._live:
            if now >= self._next_line_at or step == self._total_steps or "eval_loss" in record:
                self.say(self._status)
                self._next_line_at = now + _SECONDS_BETWEEN_LINES
            self._latest.pop("eval_loss", None)  # In a log it would pass for a later step's.

    def say(self, text: str) -> None:
        """Print `text` above the bar, with no markup and with control characters spelt out."""
        text = _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)
        if self._live:
            self._live.console.print(Text(text), soft_wrap=True)
        elif self._enabled:
            print(text, file=sys.stderr, flush=True)

    def _render(self) -> Group:
        return Group(Text(self._status), ProgressBar(self._total_steps, self._latest["step"]))

    def _describe(self) -> str:
        step = self._latest["step"]
        parts = [f"step {step}/{self._total_steps}"]
        parts += [show(self._latest[key]) for key, show in _FIELDS.items() if self._latest.get(key) is not None]
        if self._latest.get("loss", 0) is None:
            parts.insert(1, "loss not finite")
        if len(self._arrivals) > 1 and step < self._total_steps:
            (early_step, early), (late_step, late) = self._arrivals[0], self._arrivals[-1]
            minutes, seconds = divmod(round((late - early) / (late_step - early_step) * (self._total_steps - step)), 60)
            parts.append(f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left")
        return "  ".join(parts)
