"""Where the built-in tasks, passes and rewards are. They are not imported, so a name is checked without torch."""

from collections.abc import Iterable, Sized

from lamella.errors import UserError
from lamella.paths import user_path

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
REWARD_FUNCTIONS = {name: f"lamella.tasks.rl.answers:{name}" for name in ("exact_match", "final_number")}
# The option that a task cannot run without, and what to say if it is missing.
REQUIRED_OPTIONS = {
    "grpo": {"reward": "grpo needs a --reward: exact_match, final_number, file.py:name or a reward model."},
    "distill": {"teacher": "distill needs a model to learn from. Name it with --teacher."},
}
NOTHING_TO_SCORE = "--reward scores held-out answers: give --eval-data or --eval-fraction, or --task grpo."


def unknown_task(name: object, known: Iterable[str] = TASK_CLASSES) -> UserError:
    return UserError(f"There is no task {name!r}. Choose {', '.join(known)}, or name your own as file.py:name.")


def unknown_pass(name: object) -> UserError:
    return UserError(f"Unknown pass {name!r}; set its name to {', '.join(PASS_CLASSES)} or package.module:attribute.")


def unsupported_axis(task: object, axis: str, axes: Iterable[str] | None) -> UserError:
    return UserError(f"The task {task} cannot run under {axis}. Use {', '.join(axes or ())}.")


def require_weight_for_each(rewards: Sized, weights: Sized) -> None:
    if weights and len(weights) != len(rewards):
        raise UserError(f"--reward-weights has {len(weights)} for {len(rewards)} rewards. Give one for each.")


def find_reward(name: str) -> str | None:
    """Where the built-in reward of this name is, or None if the name may be a reward model's."""
    if place := REWARD_FUNCTIONS.get(name.replace("-", "_")):
        return place
    if name.endswith(".py") or not ("/" in name or user_path(name).is_dir()):
        raise UserError(
            f"There is no reward {name!r}. Choose {' or '.join(REWARD_FUNCTIONS)}, name a function as file.py:name, or "
            "give a reward model's id or folder."
        )
    return None
