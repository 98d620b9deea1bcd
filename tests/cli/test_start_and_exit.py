"""A process leaves out work at its start and its end, and nothing is lost by that."""

import subprocess
import sys

import pytest

from tests.support.tiny import chat_rows, tiny_model, write_jsonl


def python(*arguments, cwd):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=cwd)
    return result.returncode, result.stderr


def test_scikit_learn_is_imported_only_when_transformers_calls_it(tmp_path):
    pytest.importorskip("sklearn")
    tiny_model(tmp_path / "model", num_hidden_layers=1)
    write_jsonl(tmp_path / "chats.jsonl", chat_rows(2))
    script = (
        "import sys\nfrom lamella.cli import main\n"
        "main('data --model model --data chats.jsonl'.split())\n"
        "assert not {'sklearn', 'sklearn.metrics'} & sys.modules.keys()\n"
        "import transformers.generation.candidate_generator as user\n"
        # Newer releases of transformers do not import it.
        "roc_curve = getattr(user, 'roc_curve', None) or __import__('sklearn.metrics').metrics.roc_curve\n"
        "assert roc_curve([0, 1], [0.25, 0.5])[1].tolist() == [0, 1, 1]\n"
        "from sklearn.metrics import f1_score\n"
    )
    code, errors = python("-c", script, cwd=tmp_path)
    assert code == 0, errors


def test_no_extension_reports_leaks_at_exit(tmp_path):
    """Triton does from 3.9 on, if its objects are not collected."""
    tiny_model(tmp_path / "model", num_hidden_layers=1)
    write_jsonl(tmp_path / "chats.jsonl", chat_rows(2))
    code, errors = python("-m", "lamella", "train", "--model=model", "--data=chats.jsonl", "--out=run", cwd=tmp_path)
    assert code == 0 and "leaked" not in errors, errors


def test_the_ranks_that_a_command_starts_word_warnings_as_it_does(tmp_path):
    tiny_model(tmp_path / "model", num_hidden_layers=1)
    write_jsonl(tmp_path / "chats.jsonl", chat_rows(2))
    line = "-m lamella train --model model --data chats.jsonl --out run --batch-size 64 --parallel dp=2"
    code, errors = python(*line.split(), cwd=tmp_path)
    assert code == 0 and errors.count("\nWarning: At --batch-size 64") == 1 and ".py:" not in errors, errors


@pytest.mark.parametrize("line", ["-m lamella plan --model mine.py:log", "mine.py --version"])
def test_a_users_objects_are_finalized_at_exit(tmp_path, line):
    (tmp_path / "mine.py").write_text(
        "from lamella.cli import main\n"
        "class Log:\n"
        "    def __del__(self, open=open):\n"
        "        with open('log.txt', 'w') as file: file.write('kept')\n"
        "log = Log()\n"
        "log.itself = log\n"
        "if __name__ == '__main__': main()\n"
    )
    _, errors = python(*line.split(), cwd=tmp_path)
    assert (tmp_path / "log.txt").read_text() == "kept", errors
