import time

import pytest
import yaml

from lamella.errors import UserError
from lamella.state import run_folder
from lamella.state.run_folder import RunFolder
from tests.state.faults import FORKSERVER, file_size_limit, ordinary_user
from tests.support.tiny import read_jsonl


def hold(path, held):
    with RunFolder(path):
        held.set()
        time.sleep(300)


def test_one_job_at_a_time_and_a_kill_releases_the_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "_LOCK_PATIENCE_S", 0)
    held = FORKSERVER.Event()
    job = FORKSERVER.Process(target=hold, args=(tmp_path, held))
    job.start()
    try:
        assert held.wait(120)
        with pytest.raises(UserError, match="Another job"), RunFolder(tmp_path):
            pass
    finally:
        job.kill()
        job.join()
    with RunFolder(tmp_path) as run:
        run.begin(0, {"lr": 1e-5, "name": "null"})
    assert yaml.safe_load(run.config.read_text()) == {"lr": 1e-5, "name": "null"}


def test_each_step_is_logged_once_wherever_the_file_was_torn(tmp_path):
    with RunFolder(tmp_path) as run:
        run.begin(0, {})
        for step in (1, 2, 3):
            run.log({"step": step})
    whole = run.metrics.read_bytes()
    for end in range(whole.index(b"\n") + 1, len(whole) + 1):
        run.metrics.write_bytes(whole[:end])
        with RunFolder(tmp_path) as run:
            run.begin(1, {})
            run.log({"step": 2, "again": True})
        assert read_jsonl(run.metrics) == [{"step": 1}, {"step": 2, "again": True}]


def test_later_results_join_their_steps_line_even_after_a_restart(tmp_path):
    with RunFolder(tmp_path) as run:
        run.begin(0, {})
        run.log({"step": 1, "loss": float("nan")})
        run.log({"step": 2, "loss": 1.0})
        run.log({"step": 2, "eval_loss": 0.123456789})
    with RunFolder(tmp_path) as run:
        run.begin(2, {})
        run.log({"step": 2, "eval_loss": 0.5})
        with pytest.raises(ValueError, match="after step 2"):
            run.log({"step": 1})
    assert read_jsonl(run.metrics) == [{"step": 1, "loss": None}, {"step": 2, "loss": 1.0, "eval_loss": 0.5}]


@pytest.mark.parametrize("name", ["model/weights", "config.yaml", "metrics.jsonl", "checkpoints/last.ckpt"])
def test_a_foreign_folder_is_left_alone(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"its {name.split('/')[0]} would be overwritten"), RunFolder(tmp_path):
        pass
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


@pytest.mark.parametrize("result", ["model", "adapter"])
def test_a_trained_model_without_checkpoints_is_not_trained_over(tmp_path, result):
    (tmp_path / "train.log").write_text("other files do no harm")
    with RunFolder(tmp_path) as run:
        run.begin(0, {})
        (tmp_path / result).mkdir()
    with RunFolder(tmp_path) as run, pytest.raises(UserError, match="no checkpoint to resume"):
        run.begin(0, {})


def test_a_later_format_is_refused(tmp_path):
    with RunFolder(tmp_path) as run:
        run.begin(0, {})
    run.config.write_text(run.config.read_text().replace("format 1", "format 2"))
    with pytest.raises(UserError, match=r"later release.*format 2.*Upgrade"):
        RunFolder(tmp_path)


@pytest.mark.parametrize("part", [".", "checkpoints"])
def test_a_read_only_run_is_refused_before_it_trains(part):
    with ordinary_user() as folder:
        with RunFolder(folder) as run:
            run.begin(0, {})
        run.checkpoints.mkdir()
        (folder / part).chmod(0o555)
        with pytest.raises(UserError, match="is read-only"), RunFolder(folder):
            pass


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write"), RunFolder(tmp_path / "file"):
        pass
    with RunFolder(tmp_path / "run") as run:
        run.begin(0, {})
        with file_size_limit(5), pytest.raises(UserError, match=r"Cannot write .*metrics\.jsonl"):
            run.log({"step": 1})
