import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml

from lamella.cli import main
from tests.support.tiny import chat_rows, read_jsonl, tiny_model, write_jsonl


@pytest.fixture
def lamella(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with `model` and `chats.jsonl`; gives its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    tiny_model("model")
    write_jsonl("chats.jsonl", chat_rows(20))

    def run(line, *more):
        capsys.readouterr()
        try:
            main([*line.split(), *more])
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run


TRAIN = "train --model model --data chats.jsonl --out run"


def test_train_eval_export_and_report(lamella, tmp_path, monkeypatch):
    code, out, err = lamella(f"{TRAIN} --steps 3 --lr 1e-2 --eval-data chats.jsonl")
    assert (code, out.splitlines()[0]) == (0, "step: 3")
    assert "20 kept" in err
    records = read_jsonl("run/metrics.jsonl")
    assert all({"loss", "grad_norm", "lr", "tokens_per_s"} <= record.keys() for record in records)

    results = json.loads(lamella("eval --model run/model --data chats.jsonl --json")[1])
    assert results["loss"] == pytest.approx(records[-1]["eval_loss"], rel=1e-5)
    rows = [json.loads(line) for line in lamella("data --model model --data chats.jsonl --json")[1].splitlines()]
    assert (results["rows"], results["targets"]) == (20, sum(label != -100 for row in rows for label in row["labels"]))

    monkeypatch.chdir("run")
    assert lamella("export . --out ../again")[0] == 0
    trained, again = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("run/model", "again")
    )
    torch.testing.assert_close(again.state_dict(), trained.state_dict(), rtol=0, atol=0)
    assert lamella("report .")[1] == "report.html\n"

    (tmp_path / "model").rename(tmp_path / "moved")
    tiny_model(tmp_path / "other", num_hidden_layers=1)
    assert "--model" in lamella("export . --out ../third")[2]
    assert "another config" in lamella("export . --out ../third --model ../other")[2]
    assert lamella("export . --out ../third --model ../moved")[0] == 0


def test_a_flag_wins_over_the_file_and_the_resolved_config_resumes(lamella, tmp_path):
    (tmp_path / "run.yaml").write_text("model: model\ndata: chats.jsonl\nout: run\nsteps: 2\nlr: 1e-3\nbatch-size: 2\n")
    assert lamella("train run.yaml --lr 1e-5 --schedule constant", "--passes", "[{name: decay, rate: 0.5}]")[0] == 0
    resolved = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (resolved["lr"], resolved["batch_size"], resolved["passes"][0]["name"]) == (1e-5, 2, "decay")
    assert "Resuming after step 2. Changed: --steps 2 -> 3." in lamella("train run/config.yaml --steps 3")[2]
    assert "nothing is trained" in lamella("train run/config.yaml --lr 0.1")[2]
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["lr"] == 1e-5
    assert [record["lr"] for record in read_jsonl("run/metrics.jsonl")] == [1e-5] * 3
    assert lamella("train run.yaml --epochs 1 --out other")[0] == 0

    shutil.copytree("run", "copy")
    assert lamella("train copy/config.yaml --steps 4")[0] == 0
    assert [len(read_jsonl(f"{name}/metrics.jsonl")) for name in ("run", "copy")] == [3, 4]


def test_a_file_can_name_the_users_own_objects(lamella, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch, lamella\n"
        "def net(): return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))\n"
        "def rows(): return [(x, x.flip(0)) for x in torch.eye(2)]\n"
        "def loss(outputs, batch): return lamella.Loss((outputs - batch[1]).square().sum(), len(outputs))\n"
        "def cut(adjoint): return adjoint.tensor * 0\n"
    )
    options = {"model": "mine.py:net", "data": "mine.py:rows", "task": "mine.py:loss", "out": "run", "steps": 1}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(options | {"passes": [{"name": "mine.py:cut", "at": "0"}]}))
    assert lamella("train run.yaml")[0] == 0
    norms = read_jsonl("run/metrics.jsonl")[0]["block_grad_norms"]
    assert norms["0"] == 0 < norms["1"]


def test_plan_needs_only_a_config(lamella, tmp_path):
    for path in (tmp_path / "model").iterdir():
        if path.name != "config.json":
            path.unlink()
    line = "plan --model model --seq-len 128 --batch-size 4 --memory"
    assert json.loads(lamella(f"{line} 1GiB --json")[1])["fits"] is True
    assert json.loads(lamella(f"{line} 1KiB --json")[1])["fits"] is False
    assert "activations" in lamella(f"{line} 1GiB --devices 2")[1]


def test_the_questions_about_a_run_take_its_command_line(lamella, tmp_path):
    (tmp_path / "run.yaml").write_text("out: run\nlr: 1e-3\nepochs: 2\neval-data: chats.jsonl\n")
    rest = "run.yaml --model model --data chats.jsonl --seq-len 128 --keep 3 --micro-batch-size 1 --policy recompute"
    for command, answer in {
        "data": "Held-out data",
        "plan": "policy recompute in 2 blocks",
        "check": "gradients  ok",
    }.items():
        code, out, err = lamella(f"{command} {rest}")
        assert code == 0 and answer in out, err
        assert "--seq-len" in (flags := lamella(f"{command} --help")[1]) and "--keep" not in flags
        assert lamella(f"{command} {rest} --kep 3")[0] == 2
    assert not (tmp_path / "run").exists()


MISTAKES = {
    "train --model model --data absent.jsonl --out run": ["absent.jsonl"],
    "train --model ./absent --data chats.jsonl --out run": ["./absent", "does not exist"],
    "train --model model --data broken.jsonl --out run": ["broken.jsonl", "line 2", "--skip-bad-rows"],
    "train --data chats.jsonl": ["--model is required", "--out is required"],
    f"{TRAIN} --learning-rate 1": ["--learning-rate", "mean --lr"],
    f"{TRAIN} --batchsize 1": ["--batch-size"],
    f"{TRAIN} --steps none": ["--steps", "'none'"],
    f"{TRAIN} --steps 1 --epochs 1": ["--steps or --epochs"],
    f"{TRAIN} --lr nan": ["--lr"],
    f"{TRAIN} --memory lots": ["--memory", "40GiB"],
    f"{TRAIN} --optimizer adamm": ["adamm", "adamw"],
    f"{TRAIN} --schedule cosin": ["cosin", "cosine"],
    f"{TRAIN} --task stf": ["stf", "sft"],
    f"{TRAIN} --task absent.py:loss": ["absent.py"],
    f"{TRAIN} --trackers wnb": ["wnb", "wandb"],
    f"{TRAIN} --parallel tp=3": ["tp=3", "nearest"],
    f"{TRAIN} --pipeline-schedule fast": ["fast", "1f1b"],
    f"{TRAIN} --samples 1": ["--eval-data"],
    f"{TRAIN} --data broken.jsonl": ["--data is given twice"],
    f"{TRAIN} --columns text=a text=b": ["text is given twice"],
    "eval rate.yaml --model model --data broken.jsonl": ["no use for --lr"],
    "train misspelt.yaml": ["'stepz'", "'steps'"],
    "train unsafe.yaml": ["unsafe.yaml", "plain YAML"],
    "train absent.yaml": ["absent.yaml"],
    "export model --out again": ["has no checkpoint", "--out of a run"],
    f"{TRAIN} --policy recompute+offload --device cpu": ["needs a GPU"],
    "plan --model model --memory 0GiB": ["--memory"],
    "tarin": ["train"],
}


def test_a_mistake_gets_exit_code_2_and_its_cause(lamella, tmp_path):
    (tmp_path / "broken.jsonl").write_text('{"text": "fine"}\n{"text": \n')
    (tmp_path / "misspelt.yaml").write_text("stepz: 3\n")
    (tmp_path / "rate.yaml").write_text("lr: 0.1\n")
    (tmp_path / "unsafe.yaml").write_text("steps: !!python/object/apply:len [[1]]\n")
    for line, named in MISTAKES.items():
        code, out, err = lamella(line)
        assert (code, out) == (2, ""), line
        assert all(part in err for part in named), (line, err)
        assert not (tmp_path / "run/metrics.jsonl").exists(), line


@pytest.mark.hub
def test_an_unknown_model_is_explained(lamella):
    code, _, err = lamella("train --model HuggingFaceTB/no-such-model --data chats.jsonl --out run")
    assert code == 2
    assert "HuggingFaceTB/no-such-model" in err


def test_help_and_the_lower_layers_load_no_more_than_they_need():
    script = (
        "import contextlib, sys\nfrom lamella.cli import main\n"
        "with contextlib.suppress(SystemExit): main(['train', '--help'])\n"
        "assert 'torch' not in sys.modules\n"
        "from lamella.backward import *\nfrom lamella.optim import *\n"
        "from lamella.kernels import *\nfrom lamella.spmd import *\n"
        "assert not {'transformers', 'lamella.loop.trainer'} & sys.modules.keys()\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--micro-batch-size" in result.stdout


def test_the_last_lines_name_what_was_written_and_how_to_try_it(lamella):
    line = (
        "train --model model --data chats.jsonl --eval-data chats.jsonl --steps 2 --lora-rank 2 --keep-best eval_loss"
    )
    shown = dict(each.split(": ") for each in lamella(line, "--out", "my run")[1].splitlines())
    assert (shown["best_step"], shown["best_eval_loss"]) == ("2", shown["eval_loss"])
    assert {path.name for path in Path("my run").glob("[!.]*")} == {
        Path(value).name for value in shown.values() if value.startswith("my run")
    }
    _, command, *flags = shlex.split(shown["try"])
    assert flags[:2] == ["--model", "my run/model"] and lamella(f"{command} --help")[0] == 0
    assert shown["try"] == "lamella chat --model 'my run/model'"
    assert "steps 1 to 100:\n" in lamella("plan --model model --steps 100 --schedule wsd")[1]
