import json

from rich.console import Console

from lamella.cli.entry import main
from lamella.data.display import describe
from tests.data.helpers import chat, rows_of
from tests.support.tiny import chat_rows, tiny_config, write_jsonl


def test_report_counts_rows_and_marks_what_is_learned(tokenizer, capsys):
    data = [chat("[bold]Q[/]", "\x1b[2JA") | {"id": 1}, chat("Q", "A" * 99), chat("Q"), {"foo": 1}]
    Console(soft_wrap=True).print(describe(rows_of(data, tokenizer, seq_len=48, skip_bad_rows=True), tokenizer))
    shown = capsys.readouterr().out
    assert "4 rows of messages; 2 kept, 1 truncated (--seq-len is 48)" in shown
    assert "1 dropped (malformed), 1 dropped (nothing to learn)" in shown
    assert "Columns not read: id\n" in shown
    assert "max 121" in shown and "87.5% full" in shown
    assert "[bold]Q[/]<|end|>\n<|start|>assistant\n⟦\\x1b[2JA<|end|>⟧" in shown
    assert "\x1b[2J" not in shown


def test_json_has_a_line_for_each_kept_row_and_nothing_else(tmp_path, tokenizer, capsys):
    rows = chat_rows(3)
    tiny_config().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    data = write_jsonl(tmp_path / "a.jsonl", [*rows, chat("Q")])
    main(["data", "--model", str(tmp_path), "--data", str(data), "--json"])
    out, err = capsys.readouterr()
    lines = [json.loads(line) for line in out.splitlines()]
    assert [line["input_ids"] for line in lines] == [
        tokenizer.apply_chat_template(r["messages"]).input_ids for r in rows
    ]
    assert all(line.keys() == {"input_ids", "labels"} for line in lines)
    assert "1 dropped" in err
