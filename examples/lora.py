"""Fine-tune with LoRA, and run the adapter on the unchanged model. usage: lora.py [MODEL]"""

import json
import sys
from pathlib import Path

import lamella

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
chats = [json.loads(line) for line in (Path(__file__).parent / "data/tickets.jsonl").read_text().splitlines()]
training, held_out = chats[:40], chats[-4:]

lamella.Trainer(model, training, out="runs/lora", lora_rank=8, steps=4, batch_size=1, seq_len=256).fit()

before, after = (lamella.evaluate(model, held_out, adapter=at, quiet=True) for at in (None, "runs/lora/adapter"))
print(f"Held-out loss: {before['loss']:.2f} without the adapter, {after['loss']:.2f} with it.")
