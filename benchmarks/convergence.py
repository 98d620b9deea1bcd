"""Does low precision learn as well? `lamella train` from scratch on the Python standard library, in several ways.

    python benchmarks/convergence.py --json benchmarks/results/convergence.json

The runs share the GPU, so their speed means nothing.
"""

import argparse
import json
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import transformers
from results import merge

WAYS = {
    "fp32": ["--dtype", "float32"],
    "bf16, fp32 master weights": ["--master-weights"],
    "bf16, stochastic rounding": [],
    "bf16, round to nearest": ["--rounding", "nearest"],
    "bf16, 8-bit moments": ["--state-dtype", "int8"],
    "fp16, loss scaling": ["--dtype", "float16"],
    "fp8 products": ["--fp8"],
    "experts, bf16": [],
    "experts, fp8": ["--fp8"],
}
SHAPE = {
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.02,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512, "norm_topk_prob": True}


def kind(way):
    """The model that it trains. A way is compared with the first of its kind."""
    return "experts" if way.startswith("experts") else "dense"


def write_inputs(folder, model):
    dense = transformers.AutoConfig.from_pretrained(model, **SHAPE)
    shared = {key: getattr(dense, key) for key in ("vocab_size", "tie_word_embeddings", "eos_token_id")}
    for name, config in {"dense": dense, "experts": transformers.Qwen3MoeConfig(**SHAPE, **EXPERTS, **shared)}.items():
        config.save_pretrained(folder / name)
        transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder / name)
    library = Path(sysconfig.get_path("stdlib"))
    with (folder / "code.jsonl").open("w") as file:
        for path in sorted(library.rglob("*.py")):
            if not {"site-packages", "dist-packages"} & set(path.relative_to(library).parts):
                print(json.dumps({"text": path.read_text(errors="replace")}), file=file)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="gives the tokenizer")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--json", type=Path, help="a file of results to add these to")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder, arguments.model)
        command = [sys.executable, "-m", "lamella", "train", "--data", folder / "code.jsonl"]
        command += ["--steps", str(arguments.steps), "--from-scratch", "--quiet", "--eval-fraction", "0.05"]
        command += ["--batch-size", "8", "--seq-len", "512", "--lr", "5e-4", "--warmup", "50"]
        runs = {
            way: subprocess.Popen([*command, *WAYS[way], "--model", folder / kind(way), "--out", folder / way])
            for way in arguments.ways
        }
        rows = []
        for way, process in runs.items():
            if process.wait():
                print(f"{way}: failed")
                continue
            records = [json.loads(line) for line in (folder / way / "metrics.jsonl").read_text().splitlines()]
            loss, held_out = statistics.mean(record["loss"] for record in records[-50:]), records[-1]["eval_loss"]
            rows.append({"case": way, "steps": len(records), "loss": loss, "held_out_loss": held_out})
            first = next(row for row in rows if kind(row["case"]) == kind(way))
            print(f"{way:<28} last 50 steps {loss:.4f} ({loss / first['loss'] - 1:+.2%}), held out {held_out:.4f}")
    if arguments.json:
        merge(arguments.json, rows)


if __name__ == "__main__":
    main()
