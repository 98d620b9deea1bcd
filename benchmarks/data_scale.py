"""How preparing text scales: time and memory at two sizes, against the bare tokenizer, and a cached start.

    python benchmarks/data_scale.py [--megabytes 500] [--tokenizer FOLDER]

Needs no network, and Linux for the memory figures. The text is Python's own documentation, its paragraphs drawn at
random. Without a tokenizer, a byte-level BPE is trained on it. Each measurement runs in a new process.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from pydoc_data.topics import topics

PARAGRAPHS = sorted({paragraph for topic in topics.values() for paragraph in topic.split("\n\n")})
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def write_rows(path: Path, megabytes: float, chats: bool = False) -> None:
    generator = random.Random(0)

    def text(typical_paragraphs: int) -> str:
        count = 1 + int(typical_paragraphs * generator.lognormvariate(0, 1))
        return "\n\n".join(generator.choices(PARAGRAPHS, k=count))

    with path.open("w") as file:
        written = 0
        while written < megabytes * 1e6:
            if chats:
                row: dict = {"messages": [{"role": role, "content": text(2)} for role in ("user", "assistant") * 2]}
            else:
                row = {"text": text(12)}
            written += file.write(json.dumps(row) + "\n")


def train_tokenizer(folder: Path) -> None:
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(PARAGRAPHS, 32000, show_progress=False, special_tokens=["<|start|>", "<|end|>"])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def anonymous_megabytes() -> float:
    """Resident memory that no file backs, which leaves out the mapped cache."""
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024 / 1e6


def measure(what: str, data: str, tokenizer_folder: str) -> dict[str, float]:
    from transformers import AutoTokenizer

    from lamella.data import prepare

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    if what == "bare":
        texts = [json.loads(line)["text"] for line in Path(data).read_text().splitlines()]
        encode, start = tokenizer.backend_tokenizer.encode_batch_fast, time.perf_counter()
        tokens = sum(len(each.ids) for at in range(0, len(texts), 1000) for each in encode(texts[at : at + 1000]))
        return {"seconds": time.perf_counter() - start, "tokens": tokens}

    samples = [anonymous_megabytes()]

    def watch() -> None:
        while True:
            samples.append(anonymous_megabytes())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    rows = prepare(data, tokenizer).train
    rows.collate([rows[0]])
    seconds, report = time.perf_counter() - start, rows.report
    memory = {"peak": max(samples), "imports": samples[0]}
    return {"seconds": seconds, "tokens": report.tokens, "efficiency": report.efficiency, **memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=500, help="the larger size; the smaller is a tenth of it")
    parser.add_argument("--tokenizer", type=Path, help="a folder with a tokenizer and a chat template")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(*arguments.measure, str(arguments.tokenizer))))
        return

    with tempfile.TemporaryDirectory() as temporary:
        folder, large = Path(temporary), arguments.megabytes
        tokenizer = arguments.tokenizer or folder / "tokenizer"
        if not arguments.tokenizer:
            train_tokenizer(tokenizer)
        sizes = {"large": large, "small": large / 10, "chats": large / 25}
        for name, megabytes in sizes.items():
            write_rows(folder / f"{name}.jsonl", megabytes, chats=name == "chats")
        print(f"{len(os.sched_getaffinity(0))} cores, tokenizer: {arguments.tokenizer or 'trained here'}")

        def run(title: str, what: str, name: str) -> dict[str, float]:
            command = [sys.executable, __file__, "--tokenizer", tokenizer, "--measure", what, folder / f"{name}.jsonl"]
            environment = os.environ | {"LAMELLA_CACHE": str(folder / "cache")}
            result = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
            result["speed"] = sizes[name] / result["seconds"]
            line = f"{title:16}{sizes[name]:6g} MB{result['seconds']:8.2f} s{result['speed']:8.1f} MB/s"
            if "peak" in result:
                line += f"  peak {result['peak']:.0f} MB (imports {result['imports']:.0f})"
                line += f"  {result['tokens']:,} tokens, {result['efficiency']:.2%} full"
            print(line, flush=True)
            return result

        bare, small = run("bare tokenizer", "bare", "small"), run("text", "prepare", "small")
        first, again = run("text", "prepare", "large"), run("text, cached", "prepare", "large")
        run("chats", "prepare", "chats")
    print(f"time for 10 times the text:   {first['seconds'] / small['seconds']:.1f}x (at most 12)")
    print(f"memory for 10 times the text: {first['peak'] / small['peak']:.2f}x (under 1.5)")
    print(f"of the bare tokenizer's speed: {first['speed'] / bare['speed']:.0%} (at least 70%)")
    print(f"cached start, after imports:  {again['seconds']:.2f} s (under 2)")


if __name__ == "__main__":
    main()
