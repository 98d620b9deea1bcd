"""Where the built-in tasks and passes are, by name. They are not imported, so a name is checked without torch."""

from collections.abc import Iterable

from lamella.errors import UserError

TASK_CLASSES = {
    "sft": "lamella.tasks.language:LanguageModelling",
    "dpo": "lamella.tasks.preference:Preference",
    "kto": "lamella.tasks.unpaired:Unpaired",
    "reward": "lamella.tasks.reward:Reward",
    "grpo": "lamella.tasks.grpo:Grpo",
    "distill": "lamella.tasks.distillation:Distillation",
    "classify": "lamella.tasks.classification:Classification",
    "tag": "lamella.tasks.tagging:Tagging",
    "embed": "lamella.tasks.embedding:Embedding",
}
PASS_CLASSES = {
    "clip": "lamella.backward.passes.builtin:Clip",
    "quantize": "lamella.backward.passes.builtin:Quantize",
    "top_k": "lamella.backward.passes.builtin:TopK",
    "noise": "lamella.backward.passes.builtin:Noise",
    "decay": "lamella.backward.passes.builtin:Decay",
    "synthetic": "lamella.backward.passes.synthetic:Synthetic",
    "statistics": "lamella.backward.passes.builtin:Statistics",
}


def unknown_task(name: object, known: Iterable[str] = TASK_CLASSES) -> UserError:
    return UserError(f"There is no task {name!r}. Choose {', '.join(known)}, or name your own as file.py:name.")


def unknown_pass(name: object) -> UserError:
    return UserError(f"Unknown pass {name!r}; set its name to {', '.join(PASS_CLASSES)} or package.module:attribute.")
