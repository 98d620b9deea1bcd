"""How the decoder is cut and sharded."""

from lamella.models.decoder import Decoder
from lamella.parallel import Plan


def decoder_plan(model: Decoder) -> Plan:
    return Plan(blocks="blocks", first=("embed",), last=("norm", "head"))
