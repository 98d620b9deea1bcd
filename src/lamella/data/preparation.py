"""From what the user names as data to packed rows."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from typing import Any, NamedTuple

from lamella.data.batch import selection
from lamella.data.batch.arrangement import Recipe, names_of, packed_rows, template_dates
from lamella.data.batch.dataset import TokenRows
from lamella.data.classes import class_names, doubts_about_classes, find_problem
from lamella.data.images.processor import ImageProcessor
from lamella.data.images.rows import with_images
from lamella.data.options import DataOptions, require_options_fit_sources
from lamella.data.read.sources import Source, files_of, find_sources, listed
from lamella.data.row_formats import row_format
from lamella.data.tokenize.cache import digest
from lamella.data.tokenize.chat import load_template
from lamella.data.tokenize.shapes import RowFormat, Shaper
from lamella.data.tokenize.store import Store, tokenized
from lamella.errors import UserError

_RELEASED = ("sft", "dpo", "classify", "embed")  # the formats that release 0.1 read
_SHORTEST, _LONGEST, _LONGEST_WITH_IMAGES = 256, 2048, 8192  # the range of a derived sequence length


class Prepared(NamedTuple):
    """The rows to train on, and those that are held out, if any."""

    train: TokenRows
    eval: TokenRows | None


def prepare(
    data: Any,
    tokenizer: Any,
    options: DataOptions | None = None,
    *,
    task: str | RowFormat = "sft",
    eval_data: Any = None,
    vocab_size: int | None = None,
    max_length: int | None = None,
    label_names: Sequence[str] | None = None,
    pack: bool = True,
    predict: bool = False,
    images: ImageProcessor | None = None,
) -> Prepared:
    """Reads, tokenizes and packs `data`, or maps the result from the cache. Every rank may call it at once.

    `data` and `eval_data` are each a source or a list of sources: paths, globs, Hub ids, `datasets` objects, data
    frames or lists of rows. `task` is a `Task.rows`. `vocab_size` and `max_length` are the model's. `label_names`
    fixes the classes, which are otherwise those of `data`.

    With `pack=False` each document gets a row of its own. With `predict=True` rows need no targets or labels, and
    none is dropped, held out or repeated. `options.chat_template` is set on the tokenizer, so that an export keeps it.
    `images` is the `processor` of the provider of a vision-language model. Without it, no images are read.
    """
    data, options = listed(data), options or DataOptions()
    read = partial(_prepare, data, tokenizer, options, task, vocab_size, max_length, label_names, pack, predict)
    prepared = Prepared(*with_images(read(eval_data, corrected=True, images=images)))
    format = row_format(task)
    if format.name in _RELEASED and not format.frame:
        prepared.train._uncorrected = partial(read, None, corrected=False)
    for rows in prepared:
        if rows is not None:
            rows._layout = format.layout
    return prepared


def uncorrected(dataset: Any) -> TokenRows | None:
    """The data set as release 0.1 read its files, if they can be read that way.

    That release's checkpoints hold a hash of the tokens and none of the files. So only its reading can show that the
    files of such a run are unchanged.
    """
    if not isinstance(dataset, TokenRows) or dataset._uncorrected is None:
        return None
    try:
        return dataset._uncorrected()[0]
    except UserError:
        return None


def _prepare(
    data: Any,
    tokenizer: Any,
    options: DataOptions,
    task: str | RowFormat,
    vocab_size: int | None,
    max_length: int | None,
    label_names: Sequence[str] | None,
    pack: bool,
    predict: bool,
    eval_data: Any,
    corrected: bool,
    images: ImageProcessor | None = None,
) -> Prepared:
    sources = find_sources(data, keep_apart=bool(options.mix))
    eval_sources = find_sources([] if eval_data is None else eval_data)
    if not sources:
        raise UserError("There is no data. Name at least one file with --data.")
    require_options_fit_sources(options, len(sources), bool(eval_sources))
    if options.chat_template:
        tokenizer.chat_template = load_template(options.chat_template)

    vocab_size = vocab_size or len(tokenizer)
    format = row_format(task)
    pack = pack and format.packs
    shaper = Shaper(format, options, predict, corrected)
    images = images if format.takes_images else None
    shaper.takes_images = images is not None
    key = [_tokenizer_digest(tokenizer), vocab_size, shaper.key]

    def tokenize(sources: list[Source], options: DataOptions) -> list[Store]:
        return [tokenized(source, tokenizer, vocab_size, shaper, options, key, images) for source in sources]

    stores, eval_stores = tokenize(sources, options), tokenize(eval_sources, options)
    if len(dates := template_dates(stores)) > 1:  # One date must be enough to get the same tokens again.
        stores = tokenize(sources, options.model_copy(update={"template_date": date.fromisoformat(max(dates))}))
    for field, column in shaper.mapping.items():
        if corrected and not any(field in store.summary.mapped_fields for store in stores + eval_stores):
            raise UserError(f"{names_of(stores)} has no column {column!r} with values. Check its name in --columns.")

    together = format.examples_per_row if pack and not predict else 1
    seq_len = options.seq_len or _derive_seq_len(stores, together, format.sides if corrected else 1, max_length)
    problem = format.problem or (find_problem(stores) if corrected else "single")
    recipe = Recipe(
        seq_len=seq_len,
        longest_document=options.seq_len or min(seq_len, max_length or seq_len),
        need="nothing" if predict else "targets" if format.has_targets else "text",
        pack=pack,
        label_names=[str(name) for name in format.classes or label_names or class_names(stores, problem)],
        problem=problem,
    )
    pad_id = next(
        (at for at in (tokenizer.pad_token_id, tokenizer.eos_token_id) if at is not None and at < vocab_size), 0
    )
    if problem == "score" and len(recipe.label_names) > 1:
        raise UserError("The labels are scores, which have no classes. Leave those out, or add problem=single.")
    if problem == "multi" and not (recipe.label_names or predict) and any(each.summary.labels for each in stores):
        raise UserError(f"Every row of {names_of(stores)} has an empty list of labels. Add rows that have some.")
    has_classes = format.has_labels and problem == "single"
    if has_classes and recipe.need == "text" and len(recipe.label_names) == 1:
        raise UserError(
            f"Every row of {names_of(stores)} has the label {recipe.label_names[0]!r:.60}. Add another class."
        )
    if predict:
        return Prepared(packed_rows(stores, recipe, pad_id), None)
    recipe = replace(recipe, eval_fraction=options.eval_fraction)
    train = packed_rows(stores, replace(recipe, mix=options.mix), pad_id)
    if has_classes:
        train.report.warnings += doubts_about_classes(recipe.label_names)
    if format.check:
        format.check(train)
    if options.eval_fraction:
        return Prepared(train, packed_rows(stores, replace(recipe, held_out=True), pad_id))
    if not eval_stores:
        return Prepared(train, None)
    held_out = packed_rows(eval_stores, recipe, pad_id)
    if both := files_of(sources) & files_of(eval_sources):
        held_out.report.warnings.append(f"{min(both)} is in the training data too, so it is not held out.")
    return Prepared(train, held_out)


def _tokenizer_digest(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise UserError(f"{type(tokenizer).__name__} cannot map tokens to characters. Use one with a tokenizer.json.")
    # A tokenizer.json can ask for both. transformers, too, resets them on every call.
    backend.no_truncation()
    backend.no_padding()
    settings = backend.encode_special_tokens, str(tokenizer.special_tokens_map), tokenizer.chat_template
    return digest([backend.to_str(), settings])


def _derive_seq_len(stores: list[Store], together: int, sides: int, max_length: int | None) -> int:
    longest = together * max(int(selection.example_lengths(store.documents).max(initial=1)) for store in stores)
    limit = _LONGEST_WITH_IMAGES if any(store.images for store in stores) else _LONGEST
    limit = min(limit, max_length or limit)
    return sides * limit if longest > limit else min(max(1 << (longest - 1).bit_length(), _SHORTEST), limit)
