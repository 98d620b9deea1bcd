"""What `lamella data` prints."""

import json
from typing import Any

from rich.console import Console

from lamella.data.display import describe
from lamella.data.preparation import Prepared


def show_data(data: Prepared, tokenizer: Any, as_json: bool) -> None:
    """With `as_json`, stdout gets a line for each row trained on, and the report moves to stderr."""
    console = Console(stderr=as_json, soft_wrap=True)
    console.print(describe(data.train, tokenizer, samples=0 if as_json else 2))
    if data.eval is not None:
        console.print(describe(data.eval, tokenizer, "Held-out data", samples=0))
    if as_json:
        for example in data.train.examples():
            print(json.dumps(example))
