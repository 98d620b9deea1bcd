"""Messages and tools as LLaMA-Factory, ms-swift, axolotl and OpenAI write them, rewritten into the plain form."""

import re
from collections.abc import Mapping
from typing import Any

from lamella.data.read.rows import BadRow
from lamella.data.tokenize.columns import plain_name
from lamella.data.tokenize.messages import (
    ARGUMENT_KEYS,
    CONTENT_KEYS,
    IMAGE_KEYS,
    IMAGE_PARTS,
    REASONING_KEYS,
    ROLES,
    Message,
    as_list,
    as_turns,
    read_message,
    structured,
)

# In a message or a part of one, a false value under any of these keys makes it context.
_LEARN_KEYS = {
    *("weight", "loss", "loss_mask", "loss_weight", "loss_scale", "step_loss_mask", "compute_loss", "has_loss"),
    *("train", "training", "trainable", "is_trainable", "learn"),
}
_READ_KEYS = {"role", "from", *CONTENT_KEYS, *REASONING_KEYS, "name", "tool_call_id", "tool_calls", "function_call"}
_PART_KEYS = {"type", "text", "value", "thought", "refusal", *REASONING_KEYS}
_CALL_KEYS = {"id", "call_id", "type", "function", "name", *ARGUMENT_KEYS}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_CALL_ROLES = ("function_call", "tool_call")
_RESULT_ROLES = ("tool_response", "tool_result")
_PAIR_ROLES = ROLES | {"input": "user", "output": "assistant"}
_TRUTH = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
_ARGUMENTS = re.compile("arg|param|input")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)

Unread = list[tuple[str, Any]]  # the keys in messages that have no effect, with their values


def truth(value: Any) -> bool | None:
    """True or false, as a boolean, as 1 or 0, or as a table's cell spells these. None for any other value."""
    if isinstance(value, str):
        return _TRUTH.get(value.strip().lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def read_conversation(value: Any, what: str, unread: Unread) -> list[Message]:
    """As `read_messages`. A reply may also have `context`: the spans of its content that are not learned."""
    messages: list[Message] = []
    for number, item in enumerate(as_turns(value, what), 1):
        if _is_plain(item):
            messages.append({"role": item["role"], "learn": item["role"] == "assistant", "content": item["content"]})
            continue
        where = f"message {number} of {what}"
        for turn in _turns(structured(item, where) if _is_encoded(item) else item, where):
            is_call = _speaker(turn) in _CALL_ROLES
            message = _message(turn, where, unread)
            # Turns that each hold a call are one reply, with the text before them.
            if is_call and messages and _continues(messages[-1], message):
                calls = messages[-1].get("tool_calls", []) + message["tool_calls"]
                message = message | messages.pop() | {"tool_calls": calls}
            messages.append(message)
    return messages


def _is_plain(item: Any) -> bool:
    """Whether a message is just a usual role and a text. Most are, and skip the slower reading."""
    if type(item) is not dict or len(item) != 2 or type(item.get("content")) is not str:
        return False
    return item.get("role") in ("user", "assistant", "system")


def _is_encoded(item: Any) -> bool:
    return isinstance(item, str) and item.lstrip().startswith("{")


def _turns(item: Any, what: str) -> list[dict[str, Any]]:
    """One turn or, from a form such as {"human": ..., "assistant": ...}, one for each speaker."""
    if not isinstance(item, Mapping):
        raise BadRow(f"{what} must be an object with a role and content, not {item!r:.60}")
    given = {plain_name(key): value for key, value in item.items() if value is not None}
    if not given.keys().isdisjoint(("role", "from", *CONTENT_KEYS)) or given.keys().isdisjoint(_PAIR_ROLES):
        return [given]
    if null := [key for key in item if item[key] is None and _PAIR_ROLES.get(plain_name(key)) == "user"]:
        raise BadRow(f"{what} has no content under {null[0]!r}")
    order = ("system", "user", "assistant", "tool")
    speakers = sorted(given.keys() & _PAIR_ROLES.keys(), key=lambda key: (order.index(_PAIR_ROLES[key]), key))
    turns = [{"role": _PAIR_ROLES[key], "content": given[key]} for key in speakers if key != "system" or given[key]]
    # Other keys, such as a mask, are about the last of the turns.
    others = {key: value for key, value in given.items() if key not in _PAIR_ROLES}
    return turns[:-1] + [turn | others for turn in turns[-1:]]


def _speaker(turn: Mapping[str, Any]) -> str:
    return str(turn.get("role", turn.get("from", ""))).strip().lower()


def _continues(reply: Message, call: Message) -> bool:
    same = reply["role"] == "assistant" and reply["learn"] == call["learn"]
    return same and "tool_calls" in call and not call["content"] and not ("reasoning" in call and "reasoning" in reply)


def _message(turn: dict[str, Any], what: str, unread: Unread) -> Message:
    speaker = _speaker(turn)
    if speaker in (*_CALL_ROLES, *_RESULT_ROLES):
        turn["role"] = "assistant" if speaker in _CALL_ROLES else "tool"
    role = ROLES.get(_speaker(turn))
    content, *others = [turn.pop(key) for key in CONTENT_KEYS if key in turn] or [turn.pop("refusal", None)]
    unread += [("text", other) for other in others if other != content]
    if not content and "refusal" in turn:
        content = turn.pop("refusal")
    if "weight" in turn and truth(turn["weight"]) is None:
        raise BadRow(f"{what} has the weight {turn['weight']!r:.60}; use 1 to learn a reply and 0 to leave it out")
    details = turn.pop("train_detail", None) if role == "assistant" else None
    is_learned = _take_mask(turn, role == "assistant")

    context: list[tuple[int, int]] = []
    if speaker in _CALL_ROLES and content:
        content = _take_calls(turn, content, what)
    elif isinstance(content, list) and (role != "tool" or all(_is_value_part(part) for part in content)):
        content = _plain_parts(turn, content, role == "assistant", context, unread)
    for key in ("tool_calls", "function_call"):
        if calls := turn.get(key) and _decoded(turn[key], f"the tool calls of {what}"):
            turn[key] = [_plain_call(call, what, unread) for call in (calls if isinstance(calls, list) else [calls])]
    unread += [(key, value) for key, value in turn.items() if key not in _READ_KEYS]
    unread += _overruled(turn, REASONING_KEYS)
    if turn.get("tool_calls") and turn.get("function_call"):
        unread.append(("function_call", turn["function_call"]))

    message = read_message(turn | {"content": content, "weight": int(is_learned)}, what)
    if isinstance(content, list) and role != "tool" and "reasoning" in message:
        thought = read_message({"role": role, "content": content}, what).get("reasoning")
        unread += [("thinking", thought)] * (thought != message["reasoning"])
    if details:
        context = _outside_details(details, len(message["content"]), f"'train_detail' of {what}")
    is_all_context = context and sum(end - start for start, end in context) == len(message["content"])
    if is_all_context and not message.keys() & {"tool_calls", "reasoning"}:
        return message | {"learn": False}
    return message | {"context": context} if context else message


def _overruled(entries: Mapping[str, Any], synonyms: tuple[str, ...]) -> Unread:
    """Of keys that mean the same, the first is read. These are the others that hold something else."""
    given = [(key, entries[key]) for key in synonyms if entries.get(key)]
    return [(key, value) for key, value in given[1:] if value != given[0][1]]


def _take_mask(entries: dict[str, Any], is_reply: bool) -> bool:
    """Whether it is learned. The keys that say so are removed; those that cannot be obeyed stay, to be reported."""
    is_learned = True
    for key in [key for key in entries if key in _LEARN_KEYS or key == "masked"]:
        if (said := truth(entries[key])) is not None:
            wanted = said != (key == "masked")
            is_learned &= wanted
            # A weight of 1, or no mask, is a default that some tools write into every turn.
            if is_reply or not wanted or key in ("weight", "masked"):
                del entries[key]
    return is_learned


def _take_calls(turn: dict[str, Any], content: Any, what: str) -> str:
    """A call's turn holds its JSON, perhaps after a <think> block, or in <tool_call> tags. Returns the other text."""
    text = ""
    if isinstance(content, str):
        if thought := _THOUGHT.match(content):
            turn["reasoning_content"], content = thought[1].strip(), content[thought.end() :]
        if "<tool_call>" in content and not content.lstrip().startswith(("{", "[")):
            text, *blocks = content.split("<tool_call>")
            content = [block.strip().removesuffix("</tool_call>") for block in blocks]
    turn["tool_calls"] = content
    return text.strip()


def _is_value_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and "value" in part


def _plain_parts(
    turn: dict[str, Any], parts: list[Any], is_reply: bool, context: list[tuple[int, int]], unread: Unread
) -> list[Any]:
    """The parts with their text under `text`. Calls move to `turn`, and the spans of masked text to `context`."""
    plain, length = [], 0
    for given in parts:
        part = {"text": given}
        if isinstance(given, Mapping):
            part = {plain_name(key): value for key, value in given.items() if value is not None}
        kind = str(part.get("type", "text" if part.keys() & {"text", "value"} else "")).lower()
        value = next((part[key] for key in ("text", "value", "refusal") if key in part), None)
        if kind in _CALL_ROLES and value:
            turn["tool_calls"] = [*as_list(turn.get("tool_calls") or [], "the tool calls"), value]
        elif kind in _TEXT_PARTS and part.get("thought") is not True:
            plain.append({"type": "text", "text": value})
            start, length = length, length + len(str(value))
            if not _take_mask(part, is_reply) and is_reply:
                context.append((start, length))
        else:
            plain.append(part if value is None else {**part, "text": value})
        read = {*_PART_KEYS, *IMAGE_KEYS, "detail"} if (kind or next(iter(part), "")) in IMAGE_PARTS else _PART_KEYS
        unread += [(key, item) for key, item in part.items() if key not in read]
    return plain


def _outside_details(details: Any, length: int, what: str) -> list[tuple[int, int]]:
    """What axolotl's ranges of characters leave unlearned. A range includes its `end_offset`."""
    learned: list[tuple[int, int]] = []
    for detail in as_list(details, what):
        ends: list[Any] = (
            [detail.get(key) for key in ("begin_offset", "end_offset")] if isinstance(detail, Mapping) else []
        )
        if [type(end) for end in ends] != [int, int] or not 0 <= ends[0] <= ends[1]:
            raise BadRow(f"each of {what} must have the integers begin_offset and end_offset, not {detail!r:.60}")
        if truth(detail.get("train")):
            learned.append((min(ends[0], length), ends[1] + 1))
    context, at = [], 0
    for start, end in [*sorted(learned), (length, length)]:
        if start > at:
            context.append((at, start))
        at = max(at, end)
    return context


def _decoded(value: Any, what: str) -> Any:
    """JSON that may have been encoded twice."""
    return structured(structured(value, what), what)


def _plain_call(call: Any, what: str, unread: Unread) -> Any:
    call = _decoded(call, f"a tool call in {what}")
    if not isinstance(call, Mapping):
        return call
    function = _decoded(call.get("function", call), f"a tool call in {what}")
    if isinstance(function, Mapping):
        others = {plain_name(key): value for key, value in {**call, **function}.items() if key not in _CALL_KEYS}
        if not function.keys() & set(ARGUMENT_KEYS) and (key := next(filter(_ARGUMENTS.search, others), None)):
            raise BadRow(f"a tool call in {what} has {key!r:.60} but no 'arguments'; rename the key")
        unread += [*others.items(), *_overruled(function, ARGUMENT_KEYS)]
        if function.get("arguments"):
            arguments = structured(function["arguments"], f"the arguments of a tool call in {what}")
            function = {**function, "arguments": arguments}
    return {"id": call.get("id") or call.get("call_id"), "function": function}


def wrapped_tools(value: Any) -> list[Any]:
    """Each function's schema inside {"type": "function", "function": ...}, which is what templates look for."""
    tools = _decoded(value, "'tools'")
    return [
        _wrapped(_decoded(tool, "a tool")) for tool in as_list([tools] if type(tools) is dict else tools, "'tools'")
    ]


def _wrapped(tool: Any) -> Any:
    if not isinstance(tool, dict) or tool.get("type") not in (None, "function"):
        return tool
    if tool.get("function") is not None:
        return tool if tool.get("type") else {"type": "function", "function": tool["function"]}
    renamed = {"input_schema": "parameters"}
    function = {renamed.get(key, key): item for key, item in tool.items() if key != "type" and item is not None}
    return {"type": "function", "function": function} if "name" in function else tool
