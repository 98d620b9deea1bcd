"""What became of every row."""

from pydantic import BaseModel


class SourceReport(BaseModel):
    """`rows` is the sum of `kept`, `held_out` and `dropped`. Truncated and split rows are among the kept."""

    name: str
    shapes: dict[str, int]
    unread_columns: list[str]
    rows: int
    kept: int = 0
    truncated: int = 0
    split: int = 0
    held_out: int = 0
    dropped: dict[str, int] = {}
    repeats: float = 1.0
    tokens: int = 0  # in an epoch


class Report(BaseModel):
    """The counts that `lamella data` shows."""

    sources: list[SourceReport]
    seq_len: int
    lengths: dict[str, int]  # percentiles of the rows' tokens, before truncation
    packed_rows: int
    tokens: int
    targets: int
    efficiency: float  # the fraction of a batch that is not padding
    warnings: list[str]

    @property
    def kept(self) -> int:
        """The rows kept, over all sources."""
        return sum(source.kept for source in self.sources)
