"""M-RoPE (Wang et al., 2024) for packed rows."""

import torch
from torch import Tensor

from lamella.models.parts.state import State
from lamella.models.vision.inputs import Images
from lamella.residency import send


def grid_positions(images: Images, places: Tensor, positions: Tensor, merge: int) -> Tensor:
    """`[4, rows, length]`: each token's index in its document, and its position in time, height and width.

    An image's tokens lie on a grid at the position where it begins. The text goes on after the grid's longer side.
    """
    tables = []
    for inputs, size in zip(images.inputs, images.sizes, strict=True):
        index, width = torch.arange(size), int(inputs["image_grid_thw"][0, 2]) // merge
        # What its last token adds to all later positions, and each token's own distances from its index.
        shift = (max(size // width, width) - size) * (index == size - 1)
        tables.append(torch.stack([shift, -index, index // width - index, index % width - index]))
    table = send(torch.cat([*tables, torch.zeros(4, 1, dtype=torch.int64)], 1), positions.device)
    shifts, offsets = table[0, places], table[1:, places]
    before = shifts.cumsum(1) - shifts
    starts = torch.arange(positions.shape[1], device=positions.device) - positions
    return torch.cat([positions[None], positions + before - before.gather(1, starts) + offsets])


class PositionShifts(State):
    """How far the images in each slot's prompt have moved the positions of the tokens that follow it."""

    def follow(self, rotary: Tensor) -> Tensor:
        """RoPE's positions for the present call, from `grid_positions` or, without images, the plain ones."""
        shifts, positions = self._tensor("shifts", rotary), self.slots.positions
        if (prefill := self.slots.prefill) is None:
            return rotary + shifts[: len(positions)]
        furthest = rotary[1:].amax(0) if rotary.ndim == 3 else rotary
        shifts[prefill.slots] = (furthest[0] - positions)[prefill.ends[prefill.prompts]]
        return rotary
