"""Which rows make up each step."""

import numpy as np

from lamella.errors import UserError

# Rows are grouped by length within this many batches: enough to save most padding, and few enough
# that a row's company changes from epoch to epoch.
_SORTED_BATCHES = 64


def permutation(count: int, *seed: int) -> np.ndarray:
    """A shuffle of `range(count)` that stays the same across NumPy releases, which `Generator`'s need not."""
    bits = np.random.PCG64([part % 2**64 for part in seed])
    return np.argsort(bits.random_raw(count), kind="stable")


class Order:
    """The rows of each step, as a function of seed and step alone. An epoch uses every row once.

    With `lengths`, one for each row, a batch holds rows of similar length.
    """

    def __init__(
        self, n_rows: int, batch_size: int, seed: int = 0, shuffle: bool = True, lengths: np.ndarray | None = None
    ) -> None:
        if n_rows < 1:
            raise UserError("The data set is empty. Give it at least one row.")
        if batch_size < 1:
            raise UserError(f"The batch size is {batch_size}. It must be at least 1.")
        self.n_rows, self.batch_size, self.seed, self.shuffle, self.lengths = n_rows, batch_size, seed, shuffle, lengths
        self.steps_per_epoch = -(-n_rows // batch_size)
        self._latest = (0, self._epoch(0))

    def rows(self, step: int) -> list[int]:
        """The row indices of a step, counted from 0. An epoch's last batch may be short."""
        epoch, batch = divmod(step, self.steps_per_epoch)
        known, order = self._latest
        if known != epoch:
            order = self._epoch(epoch)
            self._latest = (epoch, order)
        return order[batch * self.batch_size : (batch + 1) * self.batch_size].tolist()

    def _epoch(self, epoch: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(self.n_rows)
        order = permutation(self.n_rows, self.seed, epoch)
        if self.lengths is None:
            return order
        whole, rest = np.split(order, [self.n_rows - self.n_rows % self.batch_size])
        window = np.arange(len(whole)) // (_SORTED_BATCHES * self.batch_size)
        batches = whole[np.lexsort((self.lengths[whole], window))].reshape(-1, self.batch_size)
        return np.concatenate([batches[permutation(len(batches), self.seed, epoch, 1)].ravel(), rest])
