"""The file of measured results."""

import json
from importlib import metadata

import torch

_PACKAGES = {
    "torch",
    "triton",
    "transformers",
    "liger_kernel",
    "torchtitan",
    "torchao",
    "peft",
    "trl",
    "unsloth",
    "fla_core",
}


def merge(path, rows):
    """Write `rows` in place of the earlier ones of their cases, each with the hardware and versions that gave it."""
    found = {package.name.replace("-", "_"): package.version for package in metadata.distributions()}
    setting = {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        "versions": {name: found[name] for name in sorted(_PACKAGES & found.keys())},
    }
    kept = {row["case"]: row for row in (json.loads(path.read_text()) if path.exists() else [])}
    kept |= {row["case"]: row | setting for row in rows}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(list(kept.values()), indent=1) + "\n")
