"""What is said about a run once it has ended."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path

_OUTPUTS = {
    "model": "model",
    "adapter": "adapter",
    "checkpoints": "checkpoints",
    "metrics": "metrics.jsonl",
    "options": "config.yaml",
    "profiles": "profiles",
    "tensorboard": "tensorboard",
}
# A smaller rise of the held-out loss, relative to its lowest value, is taken for noise.
_NOISE = 0.01


def describe_upturn(losses: Sequence[tuple[int, float]]) -> str | None:
    """A warning if the last of these (step, held-out loss) is above the lowest."""
    if not losses:
        return None
    (lowest_step, lowest), (last_step, last) = min(losses, key=lambda point: point[1]), losses[-1]
    if last - lowest <= _NOISE * abs(lowest):
        return None
    when = f"step {lowest_step}" if lowest_step else "the start"
    return f"The held-out loss has turned upward, from {lowest:.4g} at {when} to {last:.4g} at step {last_step}."


def list_outputs(out: Path) -> dict[str, str]:
    """The paths of what a run has written and, under `try`, the command that best shows its model."""
    outputs = {name: str(out / entry) for name, entry in _OUTPUTS.items() if (out / entry).exists()}
    if not (config := out / "model" / "config.json").is_file():  # a model of the user's own
        return outputs
    architecture = "".join(json.loads(config.read_bytes()).get("architectures") or ())
    generates = architecture.endswith(("CausalLM", "LMHeadModel", "ConditionalGeneration"))
    command = ("chat" if _has_chat_template(config.parent) else "generate") if generates else "predict"
    files = "" if command == "chat" else " --data FILE --out results.jsonl"
    return outputs | {"try": f"lamella {command} --model {shlex.quote(outputs['model'])}{files}"}


def _has_chat_template(folder: Path) -> bool:
    settings = folder / "tokenizer_config.json"
    return any(folder.glob("chat_template.*")) or (
        settings.is_file() and bool(json.loads(settings.read_bytes()).get("chat_template"))
    )
