"""The decoder family and its layers."""

from lamella.models.config import DecoderConfig
from lamella.models.decoder import Block, Decoder
from lamella.models.experts import MixtureOfExperts
from lamella.models.experts_config import ExpertsConfig
from lamella.models.heads import LanguageHead, TokenLoss
from lamella.models.layers import Attention, GatedMLP
from lamella.models.rope import Rope, RopeConfig

__all__ = [
    "Attention",
    "Block",
    "Decoder",
    "DecoderConfig",
    "ExpertsConfig",
    "GatedMLP",
    "LanguageHead",
    "MixtureOfExperts",
    "Rope",
    "RopeConfig",
    "TokenLoss",
]
