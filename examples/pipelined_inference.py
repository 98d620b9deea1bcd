"""Score replies with a model cut over two ranks. usage: pipelined_inference.py [MODEL]"""

import sys
from pathlib import Path

import lamella


def flag_surprises(result):
    if result["log_prob"] / result["targets"] < -4:
        print(f"Row {result['row']} surprises the model.")


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    tickets = Path(__file__).parent / "data/tickets.jsonl"
    lamella.predict(model, tickets, out="runs/scores.jsonl", hook=flag_surprises, parallel="pp=2")
