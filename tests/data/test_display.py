import json

from lamella.cli.data import show_data
from tests.data.helpers import chat, prepared
from tests.support.tiny import chat_rows


def test_report_counts_rows_and_marks_what_is_learned(tokenizer, capsys):
    data = [chat("[bold]Q[/]", "\x1b[2JA"), chat("Q", "A" * 99), chat("Q"), {"foo": 1}]
    show_data(prepared(data, tokenizer, seq_len=48, skip_bad_rows=True), tokenizer, as_json=False)
    shown = capsys.readouterr().out
    assert "4 rows of messages; 2 kept, 1 truncated (--seq-len is 48)" in shown
    assert "1 dropped (malformed), 1 dropped (nothing to learn)" in shown
    assert "max 121" in shown and "87.5% full" in shown
    assert "[bold]Q[/]<|end|>\n<|start|>assistant\n⟦\\x1b[2JA<|end|>⟧" in shown
    assert "\x1b[2J" not in shown


def test_json_has_a_line_for_each_kept_row_and_nothing_else(tokenizer, capsys):
    rows = chat_rows(3)
    show_data(prepared([*rows, chat("Q")], tokenizer), tokenizer, as_json=True)
    out, err = capsys.readouterr()
    lines = [json.loads(line) for line in out.splitlines()]
    assert [line["input_ids"] for line in lines] == [
        tokenizer.apply_chat_template(r["messages"]).input_ids for r in rows
    ]
    assert all(line.keys() == {"input_ids", "labels"} for line in lines)
    assert "1 dropped" in err
