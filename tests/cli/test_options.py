"""Odd options are read as they were meant, or refused with the cause."""

import inspect
import io
import random
import subprocess
import sys
import warnings

import huggingface_hub
import pytest
import yaml
from pydantic.fields import FieldInfo

import lamella
from lamella.cli import main
from lamella.cli.commands import DataCommandOptions, EvalOptions, PlanOptions, PredictOptions
from lamella.cli.parsing import Invocation, _parts
from lamella.loop import events
from lamella.monitoring.tracker_services import BUILT_IN
from lamella.optim import create_optimizer, preset
from lamella.options import CHOICES, RunConfig, flag, read_yaml
from lamella.parallel.pipeline.schedules import SCHEDULES
from lamella.ranges import bounds
from lamella.state.run_signs import CONFIG_HEADER
from lamella.task_options import TASK_OPTIONS
from lamella.tasks.registry import TASKS
from tests.support.fuzzing import SCALE, SEED
from tests.support.tiny import chat_rows, tiny_model, write_jsonl

CASES = 60 * SCALE
BASE = "model: ./model\ndata: chats.jsonl\nout: run\n"
ALIASES = "a: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path


@pytest.fixture
def files():
    tiny_model("model", num_hidden_layers=1)
    write_jsonl("chats.jsonl", chat_rows(6))


def read(folder, text, *flags):
    (folder / "run.yaml").write_text(text)
    return Invocation("train", "", ["run.yaml", *flags]).options(RunConfig)


def test_every_number_has_two_ends():
    for name, field in (RunConfig.model_fields | PlanOptions.model_fields).items():
        assert len(bounds(field)) == (2 if {int, float} & {*_parts(field.annotation)} else 0), name


def test_the_names_that_are_checked_early_are_the_librarys():
    assert (CHOICES["trackers"], CHOICES["pipeline_schedule"]) == (tuple(BUILT_IN), tuple(SCHEDULES))
    with pytest.raises(lamella.UserError, match=f"one of {', '.join(CHOICES['optimizer'])}.$"):
        create_optimizer("other", [], lr=1)
    with pytest.raises(lamella.UserError, match=f"one of {', '.join(CHOICES['schedule'])}.$"):
        preset("other")


def test_yaml_is_read_as_it_was_meant(folder):
    text = "seed: 042\nsteps: 1_000\nlr: 1e-3\nfp8: yes\nlora-rank: 08\nlora_targets: &both [a]\nlora_full: *both\n"
    config = read(folder, BASE + text)
    assert (config.seed, config.steps, config.lr, config.fp8, config.lora_rank) == (42, 1000, 1e-3, True, 8)
    assert config.lora_full == ["a"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("steps: yes", "--steps takes numbers"),
        ("betas: [0.9, no]", "--betas takes numbers"),
        ("groups: [{pattern: '*', lr: on}]", "--groups takes numbers"),
        ("timeout: 1:30", "--timeout cannot be '1:30'"),
        ("lr: 1\nlr: 2", "line 5 gives 'lr' a second time"),
        ("batch-size: 1\nbatch_size: 2", "a second time"),
        ("template_date: 2026-02-30", "day is out of range|must be in range"),
        ("seed: !!bool maybe", "not plain YAML"),
        (ALIASES, "aliases repeat too much"),
        ("passes: &self [*self]", "not plain YAML"),
        ("timeout: .inf", "its range is above 0 to 1e"),
        ("epochs: 1e308", "its range"),
        ("seq_len: 10000000000", r"its range is 2 to 2\^24"),
        ("batch_size: 1000000000", "its range"),
        ("mix: [5e-324, 1]", "its range"),
        ("parallel: dp=1000000000", "at most 65,536 ranks"),
        (f"memory: {'9' * 400}GiB", "write a size"),
        ('adapter: "a\\0b"', "NUL"),
        (f"optimizer: {'adam ' * 10_000}", "choose one of adamw"),
    ],
    ids=lambda value: value[:20],
)
def test_a_refusal_is_short_and_names_the_cause(folder, text, cause):
    with pytest.raises(lamella.UserError, match=cause) as refusal:
        read(folder, BASE + text)
    assert len(str(refusal.value)) < 500


def test_a_huge_value_in_the_data_is_cut_short(files, capsys):
    write_jsonl("chats.jsonl", [{"messages": [{"role": "some role " * 100_000, "content": "hello"}]}])
    with pytest.raises(SystemExit):
        main(["data", "--model", "model", "--data", "chats.jsonl"])
    assert "chats.jsonl, line 1" in (message := capsys.readouterr().err) and len(message) < 1500


def test_a_tilde_that_names_no_user_is_part_of_the_name(files, folder, capsys):
    (folder / "~nobody-here").mkdir()
    for name in ("model", "chats.jsonl"):
        (folder / name).rename(folder / "~nobody-here" / name)
    job = ["--model", "~nobody-here/model", "--data", "~nobody-here/chats.jsonl"]
    main(["train", *job, "--out", "~nobody-here/run", "--steps", "1"])
    main(["predict", *job, "--out", "~nobody-here/scores.jsonl"])
    main(["export", "~nobody-here/run", "--out", "~nobody-here/again"])
    assert {path.name for path in (folder / "~nobody-here").iterdir()} >= {"run", "scores.jsonl", "again"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_under_stdout_gets_a_message(files, monkeypatch, capsys):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr(sys, "stdout", full)
        with pytest.raises(SystemExit, match="2"):
            main(["data", "--model", "model", "--data", "chats.jsonl", "--json"])
    assert "Cannot use the output: No space left on device" in capsys.readouterr().err


def test_a_locale_without_unicode_gets_the_whole_output(files, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    main(["data", "--model", "model", "--data", "chats.jsonl"])
    assert "⟦" in written.getvalue().decode()


def test_help_and_a_mistake_in_the_options_do_not_wait_for_torch():
    script = (
        "import contextlib, sys\nfrom lamella.cli.entry import COMMANDS, main\n"
        "train = 'train --model m --data d --out o '\n"
        "slips = '--lr x', '--optimizer adamm', '--schedule cosin', '--trackers wnb', '--pipeline-schedule fast'\n"
        "for line in [*(f'{name} --help' for name in COMMANDS), *(train + slip for slip in slips)]:\n"
        "    with contextlib.suppress(SystemExit): main(line.split())\n"
        "    assert not {'torch', 'numpy', 'transformers'} & sys.modules.keys(), line\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


SLIPS = {
    "--task stf": "There is no task 'stf'. Choose sft, dpo",
    "--task tasks.py:Mine": "There is no Python file tasks.py.",
    "--passes [clap]": "Unknown pass 'clap'; set its name to clip",
    "--data chat.jsonl": "There is no data file or folder 'chat.jsonl'",
    "--eval-data held/*.jsonl": "There is no data file or folder 'held/*.jsonl'",
    "--eval-data chats.jsonl --eval-fraction 0.1": "Both --eval-data and --eval-fraction",
    "--mix 1 2": "--mix has 2 shares for 1 data sources",
    "--chat-template chatlm": "'chatlm' holds no chat template",
    "--model ./modle": "The model folder './modle' does not exist",
    "--model modle": "There is no folder modle",
    "--model run": "run has no config.json",
    "--revision main": "model is a folder",
    "--task dpo --task-options gama=1": "The task has no option 'gama'. It has dpo_beta, dpo_loss, gamma, reference.",
    "--task sft --task-options pack=false": "The task has no option 'pack'. It has none.",
    "--task grpo --data prompts.jsonl": "grpo needs a --reward",
    "--task grpo --reward exact_mach": "There is no reward 'exact_mach'",
    "--task distill": "distill needs a model to learn from",
    "--task distill --teacher ./teachr": "The model folder './teachr' does not exist",
    "--task dpo --task-options gamma=abc": "The task's option gamma cannot be 'abc'",
    "--task dpo --task-options dpo_loss=hinge": "'sigmoid', 'ipo', 'orpo' or 'simpo'",
    "--task kto --task-options dpo-beta=-1": "dpo-beta cannot be '-1': Input should be greater than 0",
    "--task grpo --task-options group_size=1": "group_size cannot be '1'",
    "--task grpo --reward exact_match --reward-weights 1 2": "--reward-weights has 2 for 1 rewards",
    "--task grpo --reward ./judge": "The model folder './judge' does not exist",
    "--task distill --teacher model --parallel tp=2": "The task distill cannot run under tp. Use dp, fsdp.",
    "--reward exact_match": "--reward scores held-out answers",
    "--adapter ./adaptr": "The adapter ./adaptr has no adapter_config.json",
    "--task grpo --reward mine.py:score --data promts.jsonl": "There is no data file or folder 'promts.jsonl'",
    "--task grpo --reward mine.py:score --model ./modle": "The model folder './modle' does not exist",
    "--task gpro --reward mine.py:score": "There is no task 'gpro'",
    "--out chats.jsonl": "chats.jsonl is not a folder",
    "--out chats.jsonl/run": "chats.jsonl is not a folder",
    "--out .": "is not a Lamella run, and its model would be overwritten",
}
BAD_RESULTS = {
    ("predict", "chats.jsonl"): "is a folder or the data itself",
    ("generate", "chats.jsonl/answers.jsonl"): "chats.jsonl is not a folder",
}
BAD_EXPORTS = {
    "dne --out new": "dne has no checkpoint. Give the --out of a run",
    "done --out new --step 7": "has no checkpoint of step 7. Choose one of the steps 1.",
    "done --out new --model ./modle": "The model folder './modle' does not exist",
    "done --out chats.jsonl/new": "chats.jsonl is not a folder",
    "done --out model": "already holds files that are not an earlier export",
}


@pytest.mark.parametrize("task", TASKS)
def test_a_task_has_the_options_and_axes_that_are_checked_early(task):
    assert inspect.signature(TASKS[task]).parameters == inspect.signature(TASK_OPTIONS[task]).parameters
    assert TASKS[task].axes == TASK_OPTIONS[task].axes
    for name in set(TASKS[task].flags) - {"reward", "reward_weights", "rollout"}:  # Those take objects or lists.
        ours = FieldInfo.from_annotation(inspect.signature(TASKS[task]).parameters[name].annotation)
        flags = RunConfig.model_fields[name]
        assert (ours.annotation, bounds(ours)) == (flags.annotation, bounds(flags))


def test_a_misspelt_name_or_path_is_refused_without_torch_as_the_library_refuses_it(files, folder, capsys):
    (folder / "run").mkdir()
    (folder / "run/config.yaml").write_text(CONFIG_HEADER + BASE.replace("./", ""))
    lines = [["train", "run/config.yaml", *slip.split()] for slip in SLIPS]
    lines += [[*f"{command} --model model --data chats.jsonl --out".split(), out] for command, out in BAD_RESULTS]
    (folder / "prompts.jsonl").write_text('{"prompt": "the cat"}')
    (folder / "mine.py").write_text("def score(completions): ...")
    main(["train", "--model", "model", "--data", "chats.jsonl", "--out", "done", "--steps", "1", "--quiet"])
    lines = [*([*line, "--quiet"] for line in lines), *(["export", *slip.split()] for slip in BAD_EXPORTS)]
    script = (
        f"import contextlib, sys\nfrom lamella.cli import main\nfor line in {lines}:\n"
        "    with contextlib.suppress(SystemExit): main(line)\n"
        "    assert not {'torch', 'transformers'} & sys.modules.keys(), line\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    capsys.readouterr()
    causes = [*SLIPS.values(), *BAD_RESULTS.values(), *BAD_EXPORTS.values()]
    for line, cause, early in zip(lines, causes, result.stderr.splitlines(), strict=True):
        with pytest.raises(SystemExit):
            main(line)  # With torch loaded, nothing is checked early.
        assert cause in early and early in capsys.readouterr().err


def test_the_early_checks_let_through_what_may_be_right(files, folder):
    (folder / "run").mkdir()
    (folder / "run/config.yaml").write_text(CONFIG_HEADER + BASE)
    (folder / "mine.py").touch()
    train = "RunConfig run/config.yaml "
    lines = [
        train + '--task dpo --passes [top_k,{"name":clip}] --chat-template chatml',
        train + "--data *.jsonl owner/name@part:train --mix 1 2",
        train + "--model mine.py:Provider --task added-by-mine --data made-by-mine.jsonl",
        train + "--task package.module:Mine",
        train + "--task distill --task-options teacher=model on-policy=true --out new/folder/run",
        train + "--task grpo --reward final-number owner/judge",
        "ChatConfig --model run",
    ]
    script = (
        "import sys\nfrom lamella.cli import commands\n"
        f"for kind, *flags in map(str.split, {lines}):\n"
        "    commands.Invocation('train', '', flags).options(getattr(commands, kind))\n"
        "assert 'torch' not in sys.modules\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("code", "flags"),
    [
        ("", "--model owner/name"),
        ("", "--model model --adapter owner/name"),
        ("open('made.jsonl', 'w').close()", "--data made.jsonl"),
        ("import os; os.rename('model', 'made')", "--model ./made"),
        ("import sys; sys.modules['torch'] = sys", "--task added --eval-fraction 0.1"),  # as adding a task imports it
    ],
)
def test_a_users_file_may_mend_what_looks_like_a_mistake_and_set_up_the_hub(files, folder, code, flags):
    (folder / "run.yaml").write_text(BASE + "task: grpo\nreward: mine.py:score\n")
    (folder / "mine.py").write_text(f"{code}\ndef score(completions): ...")
    script = (
        "import sys\nfrom lamella.cli import commands\nfrom lamella.references import any_resolved\n"
        f"commands.Invocation('train', '', {['run.yaml', *flags.split()]}).options(commands.RunConfig)\n"
        f"assert any_resolved() == {bool(code)} and 'huggingface_hub.constants' not in sys.modules\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_damaged_yaml_is_read_or_refused(folder):
    generator, accepted = random.Random(SEED), 0
    whole = BASE + "seed: 7\nbetas: [0.9, 0.99]\nschedule: [{curve: linear, end: 0}]\ntemplate_date: 2026-01-31\n"
    pieces = [
        *"&*!|>%@:-?#[]{},'\"\n\t 0_.\0\ufeff",
        "!!set ",
        "!!binary ",
        "!!float ",
        "<<: ",
        "&a ",
        "*a",
        "---\n",
        "0x",
    ]
    for _ in range(10 * CASES):
        text = list(whole)
        for _ in range(generator.randint(1, 3)):
            place = generator.randrange(len(text))
            text[place : place + generator.randint(0, 2)] = [generator.choice(pieces)]
        (path := folder / "run.yaml").write_text("".join(text))
        try:
            accepted += bool(RunConfig.read(read_yaml(path)))
        except lamella.UserError as error:
            assert str(error)
    assert 0 < accepted < 5 * CASES


ODD = [
    "",
    " ",
    "-1",
    "0",
    "1.5",
    "nan",
    "inf",
    "1e400",
    "9" * 30,
    "yes",
    "[]",
    "[[1]]",
    "{a: 1}",
    "é",
    "a:b",
    "./a" * 200,
]
ODD_PATHS = ["./absent", "~nobody-here/x", "./" + "a" * 300, "./model", "./chats.jsonl/x", "./a.py:b", "./[", "./*"]
STRUCTURED = {
    "schedule": ["[{steps: 0}]", "[{start: 1e300}]", "[{curve: polynomial, end: 0, power: 1e308}]", "[{steps: 1e400}]"],
    "groups": ["[{pattern: '*', lr: -1}]", "[{pattern: '*', lr: .nan}]", "[{pattern: '[', weight_decay: 1e300}]"],
    "passes": ["[clip]", "[{name: 1}]", "[{name: clip, max_norm: x}]", "[{name: clip, max_norm: 1, at: [[]]}]", "[{}]"],
}
# Their upper ends are valid, and cost what they say. Others would compile, or start ranks.
COSTLY = {"workers", "seq_len", "lora_rank", "group_size", "max_new_tokens"}
PATHS = {"model", "adapter", "teacher", "data", "eval_data", "out", "chat_template"}


def odd_values(name, field):
    if name in PATHS:
        return ODD_PATHS
    ends = [end for kind, end in bounds(field).items() if name not in COSTLY or kind in ("ge", "gt")]
    choices = [part for part in _parts(field.annotation) if isinstance(part, str)]
    likely = [*map(str, ends), *["5e-324", "1", "2"] * bool(ends), *choices, *STRUCTURED.get(name, ())]
    return ODD + 8 * likely


def test_odd_options_train_or_are_refused(files, folder):
    generator, trained = random.Random(SEED), 0
    fields = {name: field for name, field in RunConfig.model_fields.items() if bool not in _parts(field.annotation)}
    for case in range(CASES):
        options = {"model": "./model", "data": "chats.jsonl", "out": f"run-{case}", "seq_len": 64, "quiet": True}
        options |= generator.choice([{}, {}, {"eval_data": "chats.jsonl"}, {"lora_rank": 2}, {"optimizer": "muon"}])
        flags = []
        for name in generator.sample(sorted(fields), generator.choice([1, 1, 2])):
            value = generator.choice(odd_values(name, fields[name]))
            options.pop(name, None)
            flags += [flag(name), value, *[value] * (name == "betas")]
        try:
            config = read(folder, yaml.safe_dump(options), *flags)
            trainer = lamella.Trainer(**{name: getattr(config, name) for name in config.model_fields_set})
            trainer.on(events.StepEnded, lambda event, stop=trainer.stop: event.step == 2 and stop())
            with warnings.catch_warnings(action="ignore"):
                trained += bool(trainer.fit())
        except (lamella.UserError, SystemExit):
            continue
        except Exception as error:
            if not (isinstance(error, OSError) and "too long" in str(error)):  # which the command explains
                pytest.fail(f"{options} {flags}: {error!r}")
    assert trained > CASES / 6


def test_odd_options_of_the_other_commands_run_or_are_refused(files):
    generator, ran = random.Random(SEED), 0
    job = {"model": "./model", "data": "chats.jsonl"}
    commands = {
        "eval": (EvalOptions, job),
        "predict": (PredictOptions, job | {"out": "scores.jsonl"}),
        "data": (DataCommandOptions, job),
        "plan": (PlanOptions, {"model": "./model"}),
    }
    for _ in range(CASES // 2):
        kind, options = commands[command := generator.choice(sorted(commands))]
        name = generator.choice([name for name, field in kind.model_fields.items() if field.annotation is not bool])
        options = options | {name: generator.choice(odd_values(name, kind.model_fields[name]))}
        try:
            main([command, *(part for name, value in options.items() for part in (flag(name), value))])
            ran += 1
        except SystemExit as stop:
            assert stop.code == 2, (command, options)
        except Exception as error:
            pytest.fail(f"{command} {options}: {error!r}")
    assert ran > CASES / 20
