"""The decoder family and its layers."""

from lamella.models.config import DecoderConfig
from lamella.models.decoder import Block, Decoder
from lamella.models.heads import LanguageHead, TokenLoss
from lamella.models.layers import Attention, CausalAttention, GatedMLP
from lamella.models.rope import Rope, RopeConfig

__all__ = [
    "Attention",
    "Block",
    "CausalAttention",
    "Decoder",
    "DecoderConfig",
    "GatedMLP",
    "LanguageHead",
    "Rope",
    "RopeConfig",
    "TokenLoss",
]
