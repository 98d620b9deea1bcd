"""The user's choices about data."""

import io
from datetime import date
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from lamella.data.tokenize.columns import mapping_fault
from lamella.errors import UserError


class DataOptions(BaseModel):
    """How files become batches."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    seq_len: Annotated[int, Field(ge=2, le=2**24)] | None = None
    """Tokens in a packed row. Default: a power of two from 256 to 2048 that holds any example (embed: 16 of them)."""
    columns: tuple[str, ...] = ()
    """FIELD=COLUMN pairs for columns with other names, such as: instruction=ticket output=resolution."""
    skip_bad_rows: bool = False
    """Count malformed rows and go on, instead of stopping at the first."""
    encoding: str | None = None
    """The encoding of files without a byte-order mark, such as cp1251. Default: detected."""
    chat_template: str | None = None
    """A Jinja file, a model folder or `chatml`, to use in place of the model's chat template."""
    template_date: date | None = None
    """The date for a chat template that shows one, such as 2026-01-31. Default: the day the data is tokenized."""
    mix: tuple[Annotated[float, Field(ge=1e-15, le=1e15)], ...] = ()
    """Each data source's share of the tokens; sources are repeated to reach it. Default: every row once."""
    eval_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The fraction of each source's rows to hold out for evaluation."""
    system_prompt: str | None = None
    """A system prompt for the conversations that have none."""

    @field_validator("columns", mode="before")
    @classmethod
    def _check_columns(cls, value: Any, info: ValidationInfo) -> tuple[str, ...]:
        if isinstance(value, dict):
            value = [f"{field}={column}" for field, column in value.items()]
        items = value if isinstance(value, list | tuple) else [value]
        pairs = tuple(pair.strip() for item in items for pair in str(item).split(","))
        if faulty := [pair for pair in pairs if not pair.partition("=")[2]]:
            raise ValueError(f"{faulty[0]!r} is not FIELD=COLUMN")
        fields = [pair.partition("=")[0] for pair in pairs]
        if twice := [field for field in fields if fields.count(field) > 1]:
            raise ValueError(f"{twice[0]} is given twice")
        # A task may have fields of its own, so with one the check is left to `prepare`.
        if not info.data.get("task") and (fault := mapping_fault(dict(pair.split("=", 1) for pair in pairs))):
            raise ValueError(fault)
        return pairs

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), name or "utf-8")
        except LookupError:
            raise ValueError(f"{name!r} is no known text encoding; try utf-8, cp1252 or cp1251") from None
        return name


def require_options_fit_sources(options: DataOptions, sources: int, has_eval_data: bool) -> None:
    if options.mix and len(options.mix) != sources:
        raise UserError(f"--mix has {len(options.mix)} shares for {sources} data sources. Give one for each.")
    if has_eval_data and options.eval_fraction:
        raise UserError("Both --eval-data and --eval-fraction are set. Choose one.")
