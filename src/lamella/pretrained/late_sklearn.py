"""Keeps transformers from importing scikit-learn, SciPy and pandas, a second's work, for one function."""

import importlib
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

_METRICS = "sklearn.metrics"
_IMPORTER = "transformers.generation.candidate_generator"  # Every config and tokenizer imports it.


def defer_sklearn() -> None:
    """Import the module that wants `roc_curve`, and give it one that imports scikit-learn when it is called."""
    if {"sklearn", _METRICS, _IMPORTER} & sys.modules.keys():
        return
    sys.modules[_METRICS] = stand_in = ModuleType(_METRICS)
    vars(stand_in)["roc_curve"] = _roc_curve
    try:
        with suppress(ImportError):  # A release that wants more gets the real module, when it imports this itself.
            importlib.import_module(_IMPORTER)
    finally:
        del sys.modules[_METRICS]


def _roc_curve(*args: Any, **kwargs: Any) -> Any:
    return importlib.import_module(_METRICS).roc_curve(*args, **kwargs)
