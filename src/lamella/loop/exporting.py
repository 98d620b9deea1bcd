"""A Hugging Face folder from a run's checkpoint."""

from pathlib import Path

from lamella.errors import UserError
from lamella.loop.config import RunConfig, read_yaml
from lamella.loop.pretrained import Pretrained
from lamella.state import RunFolder, read_checkpoint


def export_run(run_dir: Path | str, out: Path | str, step: int | None = None) -> None:
    """Export the checkpoint of `step`, by default the last whole one. It needs one process, whatever the layout was."""
    run = RunFolder(run_dir)
    if not run.config.is_file():
        raise UserError(f"{run_dir} is not a run's folder: it has no config.yaml. Give the --out of a run.")
    config = RunConfig.read(read_yaml(run.config))
    if config.model.startswith("<") or ".py:" in config.model:
        raise UserError(f"{run_dir} trained a model of your own. Read its weights with lamella.state.read_checkpoint.")
    checkpoint, provider = read_checkpoint(run.path, step), Pretrained(config)
    classes = checkpoint.identity.get("classes") or []
    provider.build_for("classify" if classes else checkpoint.identity["options"]["task"], classes)
    provider.write(checkpoint, Path(out))
