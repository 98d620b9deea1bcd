import json
import math
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest
import yaml

from lamella import write_report
from lamella.errors import UserError


class Page(HTMLParser):
    """The report as an element tree."""

    def __init__(self, path):
        super().__init__()
        self.builder = TreeBuilder()
        self.feed(path.read_text(encoding="utf-8"))
        self.root = self.builder.close()

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, dict(attributes))
        if tag in ("meta", "input"):
            self.builder.end(tag)

    def handle_endtag(self, tag):
        self.builder.end(tag)

    def handle_data(self, data):
        self.builder.data(data)

    def charts(self):
        figures = [figure for figure in self.root.iter("figure") if "chart" in figure.get("class")]
        return {figure.find("figcaption").text.strip(): figure for figure in figures}

    def lines(self, title):
        lines = self.charts()[title].findall(".//g[@data-points]")
        return {(int(g.get("data-run")), g.get("data-kind")): dict(json.loads(g.get("data-points"))) for g in lines}

    def table(self, name):
        return [["".join(cell.itertext()) for cell in row] for row in self.root.find(f".//table[@id='{name}']")]


def make_run(folder, records, config=None):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    if config:
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder


def test_runs_are_compared(tmp_path):
    usual = {"grad_norm": 1.0, "lr": 0.1, "tokens_per_s": 5000, "peak_bytes": 2**31, "accuracy": 0.5}
    first = make_run(
        tmp_path / "a" / "run",
        [{"step": 1, "loss": 3.0, **usual}, {"step": 2, "loss": 2.0, "eval_loss": 2.5, "eval_accuracy": 0.25, **usual}],
        {"model": "m", "optimizer": {"lr": 0.1}, "only_here": True},
    )
    second = make_run(
        tmp_path / "b" / "run",
        [{"step": 1, "loss": 4.0, "mfu": 0.4, "confusion": [[71, 2], [3, 4]]}, {"step": 2, "loss": None}],
        {"model": "m", "optimizer": {"lr": 0.2}},
    )
    page = Page(write_report([first, second], tmp_path / "new" / "report.html"))
    assert page.table("summary")[1:] == [
        ["a/run", "2", "2", "2.5", "5,000", "–", "2", "0"],
        ["b/run", "2", "not finite", "–", "–", "40", "–", "1"],
    ]
    assert page.lines("Loss") == {(0, "training"): {1: 3, 2: 2}, (1, "training"): {1: 4}, (0, "held-out"): {2: 2.5}}
    assert page.lines("accuracy")[0, "held-out"] == {2: 0.25}
    for title, value in [("Gradient norm", 1), ("Learning rate", 0.1), ("Tokens per second", 5000)]:
        assert page.lines(title) == {(0, "training"): {1: value, 2: value}}
    assert page.charts()["Loss"].find(".//path[@class='marks']").get("d").startswith("M1000 ")
    assert page.table("different")[1:] == [["only_here", "true", "–"], ["optimizer.lr", "0.1", "0.2"]]
    assert page.table("same") == [["model", "m"]]
    assert [cell.text for cell in page.root.findall(".//table[@class='numbers matrix']//td")] == ["71", "2", "3", "4"]


def test_a_long_run_stays_small_and_keeps_its_spikes(tmp_path):
    records = [{"step": step, "loss": 2 + math.sin(step) / 10} for step in range(1, 100_001)]
    records[41_233]["loss"], records[77_776]["loss"] = 6.0, 1.6
    for record in records[99::100]:
        record["block_grad_norms"] = {str(block): 2 + math.sin(block * record["step"]) for block in range(32)}
        record["samples"] = [{"prompt": "p", "reply": "words " * 50}]
    out = write_report([make_run(tmp_path / "run", records)], tmp_path / "report.html")
    assert out.stat().st_size < 120_000
    page = Page(out)
    points = page.lines("Loss")[0, "training"]
    assert (min(points), max(points), points[41_234], points[77_777]) == (1, 100_000, 6.0, 1.6)
    drawn = page.charts()["Loss"].find(".//path[@class='range']").get("d")[1:].split()
    assert min(drawn, key=lambda point: int(point.split(",")[1])).startswith("412.3,")
    steps = [cell.text for cell in page.root.findall(".//td[@class='step']")]
    assert (len(steps), steps[0], steps[-1]) == (6, "step 100", "step 100,000")


def test_the_map_puts_each_norm_at_its_block_and_step(tmp_path):
    records = [{"step": step, "block_grad_norms": {"a": 1e-3, "b": 1e-3, "c": 0.0}} for step in range(1, 1001)]
    records[500]["block_grad_norms"]["b"] = 1e3
    records[-1]["block_grad_norms"]["a"] = None
    page = Page(write_report([make_run(tmp_path / "run", records)], tmp_path / "report.html"))
    heat = page.root.find(".//figure[@class='card heat wide']")
    paths = {path.get("stroke"): path.get("d") for path in heat.iter("path")}
    assert [title.text for title in heat.iter("title")] == ["a", "b", "c"]
    assert paths == {
        "#440154": "M0 0.5H992M0 1.5H496M504 1.5H1000",
        "#e5484d": "M992 0.5H1000",
        "#fde725": "M496 1.5H504",
        "#8b8d98": "M0 2.5H1000",
    }


def test_users_text_stays_text_and_nothing_is_fetched(tmp_path):
    text = "<img src=x>\"'&amp; {{ 7 * 7 }} <!-- é"
    closing = "</script></title></style>" + text
    record = {
        "step": 1,
        closing: 1.0,
        "block_grad_norms": {closing: 1.0},
        "samples": [{"prompt": closing, "reply": closing + "\ud800"}],
    }
    out = write_report([make_run(tmp_path / text, [record], {closing: closing})], tmp_path / "report.html")
    page = Page(out)
    assert page.root.find(".//h1").text == text
    assert page.table("same") == [[closing, closing]]
    assert list(page.charts()) == [closing]
    assert page.root.find(".//rect/title").text == page.root.find(".//summary[@class='text']").text == closing
    assert page.root.find(".//details[@class='card samples']//td[@class='text']").text == closing + "?"
    assert len(page.root.findall(".//script")) == 1
    assert not [element for element in page.root.iter() if {"src", "href"} & element.attrib.keys()]
    assert not re.search(r"https?:|url\(|@import", out.read_text(encoding="utf-8"))


@pytest.mark.parametrize("key", ["samples", "completions"])
def test_replies_are_shown_as_text_and_other_values_under_their_key_are_left_out(tmp_path, key):
    values = ["text", ["text"], [{"text": "a"}], [{"prompt": "<b>ask", "reply": "<i>answer", "reward": 1}]]
    run = make_run(tmp_path / "run", [{"step": step, key: value} for step, value in enumerate(values, 1)])
    (shown,) = Page(write_report(run)).root.findall(".//details[@class='card samples']")
    assert shown.find("summary").text.endswith("<b>ask")
    assert [cell.text for cell in shown.findall(".//td[@class='text']")] == ["<i>answer"]


def test_a_resumed_and_unfinished_log_is_read(tmp_path):
    run = make_run(tmp_path / "run", [{"step": step, "loss": loss} for step, loss in [(1, 3), (2, 9), (2, 2)]])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    assert Page(write_report([run], tmp_path / "report.html")).lines("Loss") == {(0, "training"): {1: 3, 2: 2}}


@pytest.mark.parametrize("losses", [[0, 0], [-5, -5], [-1, 1], [1e-30, 1e38], [1, 1 + 1e-15], [math.nan, 1]])
def test_any_range_of_values_lies_inside_its_chart(tmp_path, losses):
    run = make_run(tmp_path / "run", [{"step": step, "loss": loss} for step, loss in enumerate(losses)])
    chart = Page(write_report([run], tmp_path / "report.html")).charts()["Loss"]
    assert all(0 <= float(n) <= 1000 for n in re.split("[ ,]", chart.find(".//path[@class='line']").get("d")[1:]))
    labels = [label.text for label in chart.findall(".//span[@class='y']")]
    assert 2 <= len(set(labels)) == len(labels) <= 8


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("metrics.jsonl", "", "no steps yet"),
        ("metrics.jsonl", '{"step": 1}\n[]\n', r"metrics.jsonl:2 is not"),
        ("config.yaml", "a: [", "config.yaml; mend"),
    ],
)
def test_a_broken_file_is_named(tmp_path, file, content, message):
    run = make_run(tmp_path / "run", [{"step": 1}])
    (run / file).write_text(content)
    with pytest.raises(UserError, match=message):
        write_report([run], tmp_path / "report.html")


def test_wrong_paths_are_refused(tmp_path):
    run = make_run(tmp_path / "run", [{"step": 1}])
    for runs, out, message in [
        ([], tmp_path / "report.html", "at least one"),
        ([tmp_path / "absent"], tmp_path / "report.html", "absent/metrics.jsonl"),
        ([run], run / "metrics.jsonl", "does not end in .html"),
        ([run], run / "metrics.jsonl" / "report.html", "Cannot write .* Not a directory"),
    ]:
        with pytest.raises(UserError, match=message):
            write_report(runs, out)
    assert (run / "metrics.jsonl").read_text() == '{"step": 1}\n'


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(make_run(tmp_path / "run", [{"step": 1}]))
    assert write_report("~/run") == tmp_path / "run/report.html"
    assert write_report("~/run", "~/other.html").samefile(tmp_path / "other.html")


def test_the_report_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, lamella.monitoring.report; sys.exit('torch' in sys.modules)"],
        check=True,
    )


def test_the_evaluation_before_training_is_step_0(tmp_path):
    first = {"step": 1, "loss": 3.0, "initial_eval_loss": 4.0, "initial_samples": [{"prompt": "Q", "reply": "before"}]}
    path = write_report(make_run(tmp_path / "run", [first, {"step": 2, "loss": 2.0, "eval_loss": 2.5}]))
    assert {0: 4.0, 2: 2.5} in Page(path).lines("Loss").values()
    assert list(Page(path).charts()) == ["Loss"]
    assert "before" in path.read_text()
