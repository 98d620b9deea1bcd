"""Train a classifier that routes tickets to teams, and use it. usage: classification.py [MODEL]"""

import json
import sys
from pathlib import Path

import lamella

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
rows = []
for line in (Path(__file__).parent / "data/tickets.jsonl").read_text().splitlines():
    _, ticket, reply = json.loads(line)["messages"]
    rows.append({"text": ticket["content"], "label": reply["content"].split()[1].rstrip(".")})

record = lamella.Trainer(model, rows, "classify", out="runs/router", batch_size=1, eval_fraction=0.1).fit()
print(f"Held-out accuracy: {record['eval_accuracy']:.0%}")
print(lamella.predict("runs/router/model", [{"text": "My lamp has not arrived."}], quiet=True))
