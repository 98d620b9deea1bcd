"""A Hugging Face folder from a run's checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lamella.errors import UserError
from lamella.models.parts.head import Head
from lamella.options import RunConfig
from lamella.paths import user_path
from lamella.pretrained.exportable import Exportable
from lamella.pretrained.model_card import recorded_results
from lamella.pretrained.peft_format import CONFIG
from lamella.pretrained.source import Source, unpack_tokenizer
from lamella.references import names_code
from lamella.state import model_state, read_checkpoint
from lamella.state.checkpoints import CheckpointWeights, retry_if_pruned
from lamella.state.destinations import require_place_for_export
from lamella.state.mappers import LazyTensors
from lamella.state.run_folder import RunFolder
from lamella.state.run_signs import is_run

_NOT_SETTINGS = ("weights", "adapter")


def export_run(
    run_dir: Path | str, out: Path | str, *, step: int | None = None, model: Path | str | None = None
) -> None:
    """Export the checkpoint of `step`, by default the last whole one. It needs one process, whatever the layout was.

    `run_dir` is a run's folder or one of its checkpoints. With LoRA, `out` is the merged model, and the adapter is in
    its folder `adapter`. `model` says where the model that the run began from is now, if it has moved.
    """
    source = RunFolder(run_dir).path

    def export() -> None:
        checkpoint = read_checkpoint(source, step=step)
        with checkpoint.held_open():
            _export(checkpoint, source, user_path(out), model)

    retry_if_pruned(export)


def _export(checkpoint: CheckpointWeights, run_dir: Path, out: Path, model: Path | str | None) -> None:
    if (run := checkpoint.extra("run")) is None:
        raise UserError(f"{run_dir} was not saved by the Trainer. Read it with lamella.state.read_checkpoint.")
    trained = checkpoint.identity["model"]
    config = _config(run_dir, run["options"], trained, model)
    config = config.model_copy(update={"image_options": (*run.get("image_options", ()), *config.image_options)})
    _check_destination(run_dir, out, config)
    require_place_for_export(out)
    source = Source(config, unpack_tokenizer(run["tokenizer"]) if run.get("tokenizer") else None)
    source.adapter = None
    provider = Exportable(config, source=source, config_changes=run.get("config_changes"), begun=checkpoint.identity)
    provider.chat_template, provider.data_counts = run["chat_template"], run.get("data", {})
    provider.stop_tokens = run.get("stop_tokens", [])
    if "images" in trained:
        provider.use_images()
    settings = json.loads(json.dumps(provider.hyperparameters))
    if changed := [
        key for key in trained | settings if key not in _NOT_SETTINGS and trained.get(key) != settings.get(key)
    ]:
        raise UserError(
            f"{config.model} has another config than the model that {run_dir} began from: {changed[0]} was "
            f"{trained.get(changed[0])!r}. Give that model with --model."
        )
    dtype = next(tensor.dtype for tensor in checkpoint.values() if tensor.is_floating_point())
    built = provider.build_for(dtype, Head(*run["head"]) if "head" in run else _head(checkpoint.identity))
    # The checkpoint leaves out the frozen weights.
    has_frozen = config.uses_lora or "images" in trained
    if has_frozen and provider.identity.get("weights") != trained.get("weights"):
        raise UserError(f"The weights of {config.model} are not those that {run_dir} was trained on. Put those back.")
    base = provider.base_weights() if has_frozen and not config.from_scratch else {}
    state = model_state(built)

    def weight(name: str) -> Tensor:
        if name in checkpoint:
            return checkpoint[name]
        if name in base:
            return base[name].to(state[name].dtype)
        # It is frozen, and the folder could do without it.
        fresh = provider.architecture.initial_weights({name: torch.empty_like(state[name], device="cpu")}, config.seed)
        return dict(fresh)[name].to(state[name].dtype)

    provider.write_model(LazyTensors(list(state), weight), out)
    provider.write_adapter(checkpoint, out / "adapter")
    # A checkpoint that still lies in its run has that run's metrics two folders up.
    home = next((folder for folder in (run_dir, *run_dir.resolve().parents[:2]) if is_run(folder)), run_dir)
    provider.write_cards(out, out / "adapter", recorded_results(RunFolder(home).metrics, checkpoint.step))


def _head(identity: Mapping[str, Any]) -> Head:
    """For a checkpoint of the first release, which did not record its head."""
    if classes := identity.get("classes"):
        return Head("classifier", tuple(classes))
    return Head("none" if identity["options"]["task"] == "embed" else "language")


def _config(
    run_dir: Path | str, options: dict[str, Any], trained: Mapping[str, Any], model: Path | str | None
) -> RunConfig:
    """The run's options, but for the adapter that it began from, of which the checkpoint has all that matters."""
    began = options["model"]
    if names_code(began):
        raise UserError(f"{run_dir} trained a model of your own. Read its weights with lamella.state.read_checkpoint.")
    if model is None and Path(began).is_absolute() and not Path(began).exists():
        raise UserError(f"{run_dir} began from {began}, which is gone. Say where it is now with --model.")
    lora = {f"lora_{name}": value for name, value in trained.get("lora", {}).items()}
    moved = {} if model is None or str(model) == began else {"model": str(model), "revision": None}
    return RunConfig.read(options | lora | moved | {"adapter": None, "dora": "dora" in trained})


def _check_destination(source: Path, out: Path, config: RunConfig) -> None:
    home = out.resolve().parent
    if out.name == "model" and out.exists() and is_run(home) and not source.resolve().is_relative_to(home):
        raise UserError(f"{out} is the result of another run, and would be lost. Choose another folder.")
    if not config.uses_lora and (out / "adapter" / CONFIG).is_file():
        raise UserError(
            f"{out} holds an adapter, which would stay beside a model that it does not belong to. "
            f"Choose another folder, or move {out / 'adapter'}."
        )
