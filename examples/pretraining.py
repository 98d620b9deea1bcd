"""Pretrain a small Llama from scratch on Python source code. usage: pretraining.py [MODEL_WITH_A_TOKENIZER]"""

import json
import sys
from pathlib import Path

import transformers

import lamella

tokenizer = transformers.AutoTokenizer.from_pretrained(*sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct"])
shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape)
for part in (config, tokenizer):
    part.save_pretrained("runs/small-llama")

sources = [{"text": path.read_text()} for path in sorted(Path(json.__file__).parent.glob("*.py"))]
options = {"steps": 30, "seq_len": 128, "optimizer": "muon", "lr": 1e-2, "schedule": "wsd", "warmup": 5}
print(lamella.Trainer("runs/small-llama", sources, out="runs/pretraining", from_scratch=True, **options).fit()["loss"])
