"""Weights in and out of Hugging Face folders, and checkpoints."""

from lamella.state.checkpoints import Checkpoints, read_checkpoint
from lamella.state.decoder_names import decoder_mapper
from lamella.state.export import export_model
from lamella.state.hub import resolve_model
from lamella.state.mappers import Mapper, Rule, concatenate, drop, rename, shard, split, stack, transpose
from lamella.state.saving import save_weights
from lamella.state.weights import load_weights, model_state, read_weights

__all__ = [
    "Checkpoints",
    "Mapper",
    "Rule",
    "concatenate",
    "decoder_mapper",
    "drop",
    "export_model",
    "load_weights",
    "model_state",
    "read_checkpoint",
    "read_weights",
    "rename",
    "resolve_model",
    "save_weights",
    "shard",
    "split",
    "stack",
    "transpose",
]
