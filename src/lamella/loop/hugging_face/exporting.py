"""A Hugging Face folder from a run's checkpoint."""

import json
from pathlib import Path

from torch import Tensor

from lamella.errors import UserError
from lamella.loop.config import RunConfig, read_yaml
from lamella.loop.hugging_face.provider import Pretrained
from lamella.state import model_state, read_checkpoint
from lamella.state.mappers import LazyTensors
from lamella.state.run_folder import RunFolder


def export_run(
    run_dir: Path | str, out: Path | str, *, step: int | None = None, model: Path | str | None = None
) -> None:
    """Export the checkpoint of `step`, by default the last whole one. It needs one process, whatever the layout was.

    With LoRA, `out` is the merged model, and the adapter is in its folder `adapter`. `model` says where the model
    that the run began from is now, if it has moved.
    """
    run = RunFolder(run_dir)
    if not run.config.is_file():
        raise UserError(f"{run_dir} is not a run's folder: it has no config.yaml. Give the --out of a run.")
    config = RunConfig.read(read_yaml(run.config))
    if config.model.startswith("<") or ".py:" in config.model:
        raise UserError(f"{run_dir} trained a model of your own. Read its weights with lamella.state.read_checkpoint.")
    if model is not None:
        config = config.model_copy(update={"model": str(model)})
    elif Path(config.model).is_absolute() and not Path(config.model).exists():
        raise UserError(f"{run_dir} began from {config.model}, which is gone. Say where it is now with --model.")
    checkpoint, provider = read_checkpoint(run.path, step=step), Pretrained(config)
    settings = json.loads(json.dumps(provider.hyperparameters))
    if model is not None and any(checkpoint.identity["model"].get(key) != settings[key] for key in settings):
        raise UserError(f"{model} has another config than the model that {run_dir} began from. Give that one.")
    classes = checkpoint.identity.get("classes") or []
    dtype = next(tensor.dtype for tensor in checkpoint.values() if tensor.is_floating_point())
    built = provider.build_for(dtype, "classify" if classes else checkpoint.identity["options"]["task"], classes)
    if not config.uses_lora:
        provider.write_model(checkpoint, Path(out))
        return
    # The checkpoint leaves out the frozen weights.
    if provider.identity.get("weights") != checkpoint.identity["model"].get("weights"):
        raise UserError(f"The weights of {config.model} are not those that {run_dir} was trained on. Put those back.")
    base = {} if config.from_scratch else provider.base_weights()

    def weight(name: str) -> Tensor:
        return checkpoint[name] if name in checkpoint else base[name].to(dtype)

    provider.write_model(LazyTensors(list(model_state(built)), weight), Path(out))
    provider.write_adapter(checkpoint, Path(out, "adapter"))
