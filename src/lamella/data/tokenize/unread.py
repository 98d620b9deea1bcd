"""The rule for all that a row holds: it is used, known to be harmless, or named in a warning with what follows."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from lamella.data.tokenize.columns import is_null, knows_columns, mapped_fields, plain_name
from lamella.data.tokenize.dialects import truth
from lamella.data.tokenize.fields import Fields


class Ignored(NamedTuple):
    name: str
    """Such as "the column 'images'"."""
    consequence: str


# Bookkeeping: where a row is from, what it is about, and settings of an API call.
_HARMLESS = re.compile(
    r"|#|unnamed:?_\d+|index_level_\d+|(num|n)_\w+|key|meta|(created|updated)\w*|(chosen|rejected)_(score|rating|rank)"
    r"|(score|rating)_(chosen|rejected)|label_(text|name|names)|parallel_tool_calls|tool_choice|cache_control|eot"
    r"|(\w+_)?(ids?|uu?id|guid|idx|index|hash|url|link|source|src|origin|dataset|subset|licen[cs]e|lang|language"
    r"|date|time|timestamp|year|author|annotator|model|generator|version|category|channel|topic|subject|domain|tags?|type|task"
    r"|level|difficulty|count|length|len|path|file|filename|info|metadata|annotations|signature|ipython)"
)
_MEDIA = re.compile(
    r"(\w+_)?(images?|imgs?|pictures?|photos?|videos?|audios?|pixel_values|objects)(_(?!ids?$)\w+|\d+)?"
)
_NO_MEDIA = "the model gets no image, video or sound, only the text about it. Remove these rows"
_NO_MASK = (
    "this neither masks nor weights anything. Only replies are learned, all alike, except those whose message has a "
    "key such as weight or loss_mask set to 0"
)
_NO_VERDICT = "each reply is learned alike, however good it is. Remove the bad rows, or use --task kto"
_OUTSCORED = "the chosen reply is preferred although the rejected one scores higher. Swap them, or remove these rows"
_UNSEEN = "the model never sees these values. If it should, put them into the text, or map them with --columns"
_HELD_OUT = "rows that were meant to be held out are trained on. Give them a file of their own, for --eval-data"
_NOT_LEARNED = "the model does not learn this text. To learn it as the reply, pass --columns output={}"
_ONE_DOCUMENT = (
    "each row is one document, of which only labels or a loss_mask decide what is learned. Give each document a row, "
    "with all its tokens in input_ids"
)
_ONLY_TEXT = "only the text is learned. To learn a reply to it, pass --columns instruction=COLUMN output={}"
# Where replies are learned, by a column's or key's name. The first match wins.
_OF_REPLIES = {
    r"rejected\w*|non_preferred\w*": "only the better reply is learned. To learn from the pair, use --task dpo",
    r"(\w+_)?(weights?|masks?|masked|loss|train|training|trainable|learn)(_\w+)?": _NO_MASK,
    r"labels?|kto_tag|(\w+_)?(score|reward|rating|quality|correct|verified|approved|thumbs_up)": _NO_VERDICT,
    r"(\w+_)?(solution|reasoning|rationale|explanation|cot|thoughts?|thinking|answer|response|output|completion)"
    r"|corrected|target": _NOT_LEARNED,
}
# Names that end as bookkeeping does.
_OF_MASKS = re.compile(r"(loss|mask|weight)_\w+")
_OF_VERDICTS = re.compile(r"(label|quality|feedback)_(id|text|name|tag|type|level)")
_OF_TOKENS = re.compile(r"(position|token_type|target|output|decoder_input|prompt|completion|response|labels?)_ids")
_OF_A_PROMPTS_LENGTH = re.compile(r"(prompt|source|prefix|context)_(len|length)")
_OF_A_CHOSEN_SCORE = re.compile(r"chosen_(score|rating)|(score|rating)_chosen")
_WORDS_IN_PROSE = 6
_PARTS_OF_A_PROMPT = ("instruction", "system", "input", "history", "tools")


def bears_on_a_prompt(column: Any, fields: Fields) -> bool:
    """Whether the column is meant for the model to see, and not only for a reward."""
    return _by_name(plain_name(column), False) == _NO_MEDIA or _is_part_of_a_prompt(column, fields)


def _is_part_of_a_prompt(column: Any, fields: Fields) -> bool:
    is_named_so = any(column in fields.columns_of(name) for name in _PARTS_OF_A_PROMPT)
    return is_named_so and not isinstance(fields.row[column], Mapping)


def unread_columns(row: Mapping[Any, Any], fields: Fields) -> list[Any]:
    return [column for column in row if column not in fields.read_columns and not _is_empty(row[column])]


def unread_warnings(row: Mapping[Any, Any], fields: Fields, has_targets: bool, predict: bool) -> Iterator[Ignored]:
    """`has_targets` says whether replies are learned. A prediction learns nothing, so only its input matters."""
    prompts = [fields.peek(name) for name in ("prompt", "messages") if fields.was_read(name)]
    for column in unread_columns(row, fields):
        name, value = plain_name(column), row[column]
        if knows_columns([name]) and any(_repeats(value, row[read]) for read in fields.read_columns):
            continue
        if _is_part_of_a_prompt(column, fields) and any(_quotes(prompt, value) for prompt in prompts):
            continue
        if (
            name == "text"
            and isinstance(value, str)
            and (fields.peek("output") and str(fields.peek("output")) in value)
        ):
            continue  # Alpaca's rows also come formatted as one text.
        consequence = _consequence(name, value, has_targets) or _despite_its_name(name, value, fields, has_targets)
        if consequence == _NOT_LEARNED and fields.was_read("text"):
            consequence = _ONLY_TEXT
        if consequence and (not predict or bears_on_a_prompt(column, fields)):
            yield Ignored(f"the column {column!r:.60}", consequence.format(str(column)[:60]))
    for name, value in fields.unread_keys:
        if _is_empty(value):
            continue
        consequence = _consequence(name, value, has_targets, in_message=True)
        consequence = consequence or _despite_its_name(name, value, fields, has_targets)
        if consequence and (consequence == _NO_MEDIA or not predict):
            yield Ignored(f"the message key {name!r:.60}", _UNSEEN if "{}" in consequence else consequence)


def _consequence(name: str, value: Any, has_targets: bool, in_message: bool = False) -> str | None:
    if name == "split":
        return _HELD_OUT if str(value).lower().startswith(("test", "val", "dev", "eval")) and has_targets else None
    # Beside a row it names a source; in a message, it tells reasoning from a reply.
    if in_message and name == "channel":
        return _UNSEEN
    consequence = _by_name(name, has_targets)
    # A true label or a weight of 1 asks for what happens anyway. In a message, it is left only on a user's turn.
    asks_nothing = consequence == _NO_VERDICT or (consequence == _NO_MASK and not in_message and "mask" not in name)
    return None if asks_nothing and truth(value) else consequence


def _despite_its_name(name: str, value: Any, fields: Fields, has_targets: bool) -> str | None:
    """What follows from a value whose name passes for bookkeeping."""
    if isinstance(value, Mapping):  # such as `metadata`
        inner = (
            _despite_its_name("", item, fields, has_targets) or _consequence(plain_name(key), item, has_targets)
            for key, item in value.items()
            if not _is_empty(item)
        )
        return next((each for each in inner if each in (_NO_MASK, _NO_MEDIA)), None)
    if fields.was_read("input_ids"):
        if _OF_TOKENS.fullmatch(name) and isinstance(value, list):
            is_default = not any(value) or (name == "position_ids" and value.count(0) < 2)
            return None if is_default else _ONE_DOCUMENT
        if has_targets and _OF_A_PROMPTS_LENGTH.fullmatch(name):
            return None if fields.was_read("labels") or fields.was_read("loss_mask") else _ONE_DOCUMENT
    if has_targets and not truth(value):
        if _OF_MASKS.fullmatch(name):
            return _NO_MASK
        if _OF_VERDICTS.fullmatch(name) and "label" not in fields:
            return _NO_VERDICT
    if _OF_A_CHOSEN_SCORE.fullmatch(name) and fields.was_read("chosen"):
        rivals = mapped_fields(fields.row, {"score": name.replace("chosen", "rejected")})
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            return _OUTSCORED if float(value) < float(rivals["score"]) else None
    is_text = isinstance(value, str) and not value.startswith(("{", "["))  # A table's cell holds metadata as JSON.
    return _UNSEEN if is_text and value.count(" ") + 1 >= _WORDS_IN_PROSE else None


@lru_cache(maxsize=2**16)
def _by_name(name: str, has_targets: bool) -> str | None:
    name = name[:100]  # The patterns take quadratic time.
    if _MEDIA.fullmatch(name):
        return _NO_MEDIA
    if name != "kto_tag" and _HARMLESS.fullmatch(name.strip("_")) and name not in ("input_ids", "label_ids"):
        return None
    matches = (consequence for pattern, consequence in _OF_REPLIES.items() if re.fullmatch(pattern, name))
    return next(matches, _UNSEEN) if has_targets else _UNSEEN


def _repeats(value: Any, read: Any) -> bool:
    """Whether a column only repeats one that was read, as a `prompt` beside its `messages` does."""
    if isinstance(value, str) and isinstance(read, list):
        return any(isinstance(turn, dict) and value in (turn.get("content"), turn.get("value")) for turn in read)
    return type(value) is type(read) and isinstance(value, str | list) and value == read


def _quotes(prompt: Any, value: Any) -> bool:
    """A prompt that was made from a row's question holds it among other words."""
    texts = [turn.get("content") for turn in prompt if isinstance(turn, dict)] if isinstance(prompt, list) else [prompt]
    return isinstance(value, str) and any(isinstance(text, str) and value.strip() in text for text in texts)


def _is_empty(value: Any) -> bool:
    return is_null(value) or (isinstance(value, str | list | dict) and not value)
