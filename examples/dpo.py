"""Teach a model to prefer short replies to rambling ones. usage: dpo.py [MODEL]"""

import json
import sys
from pathlib import Path

import lamella

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
pairs = []
for line in (Path(__file__).parent / "data/tickets.jsonl").read_text().splitlines()[:24]:
    *prompt, reply = json.loads(line)["messages"]
    rambling = {"role": "assistant", "content": f"Well, let me think about that. {reply['content']}"}
    pairs.append({"prompt": prompt, "chosen": [reply], "rejected": [rambling]})

options = {"seq_len": 512, "batch_size": 2, "lr": 1e-5, "eval_fraction": 0.2}
record = lamella.Trainer(model, pairs, "dpo", out="runs/dpo", **options).fit()
print(f"The short reply wins in {record['eval_accuracy']:.0%} of the held-out pairs.")
