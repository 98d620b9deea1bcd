"""What a chat template does with each part of a conversation.

A probe is a conversation of the same shape in which every text is replaced by a unique word. Rendered, it shows
which parts the template leaves out, and where each reply's own words end. Rows of one shape share a probe.
"""

import re
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

from lamella.data.tokenize.messages import REASONING_KEYS, Message
from lamella.data.tokenize.shapes import Chat

WORD = re.compile(r"Wq7\d+x")
LOST_TEXT = "rows have a reply that the chat template leaves out or changes, so it is not learned as it is"
LOST_MESSAGE = "rows have a message that the chat template leaves out, so the model does not see it"
LOST_SYSTEM = (
    "rows have a system prompt, which the chat template leaves out, so the model does not see it; "
    "move it into the user's message, or choose another --chat-template"
)
_LOST_TOOLS = "rows have tools, which the chat template does not show, or not all of them"
_LOST_NAME = "rows have a speaker's name, which the chat template leaves out, so the model does not see it"
_LOST_CALL = "rows have a tool call that the chat template leaves out in whole or in part, so it is not learned"
_LOST_BESIDE_CALL = "rows have text beside a tool call, which the chat template leaves out, so it is not learned"
_LOST_REASONING = "rows have reasoning, which the chat template does not show, so it is not learned"
_LOST_THINKING = "rows have text before </think>, which the chat template removes, so it is not learned"
_LOST_EARLIER = (
    "rows have reasoning before their last question, which the chat template removes, so it is not learned; "
    "to learn it, end a row at that reply"
)


class Word(NamedTuple):
    text: str
    is_learned: bool
    note: str | None  # what to say if it is lost


def shape_of(chat: Chat) -> Hashable:
    """Equal for conversations that have the same probe."""
    messages = [
        (m["role"], m["learn"], _texts_present(m), "reasoning" in m, "name" in m, len(m.get("tool_calls", ())))
        for m in chat.messages
    ]
    return tuple(messages), len(chat.tools or ()), repr(chat.template_options)


def _texts_present(message: Message) -> Hashable:
    content = message["content"]
    if message["role"] != "assistant":
        return bool(content.strip()), content.lstrip().startswith("<tool_response>")
    thought, closed, answer = content.rpartition("</think>")
    return bool(closed), bool(thought.rpartition("<think>")[2].strip()), bool(answer.strip())


def probe_of(chat: Chat) -> tuple[Chat, list[Word]]:
    words: list[Word] = []
    last_question = max((index for index, message in enumerate(chat.messages) if message["role"] == "user"), default=0)

    def word(note: str | None, is_learned: bool = False) -> str:
        words.append(Word(f"Wq7{len(words)}x", is_learned, note))
        return words[-1].text

    def other_turn(message: Message) -> Message:
        if not message["content"].strip():
            return message
        text = word(LOST_SYSTEM if message["role"] == "system" else LOST_MESSAGE)
        is_wrapped = message["content"].lstrip().startswith("<tool_response>")
        return message | {"content": f"<tool_response>\n{text}\n</tool_response>" if is_wrapped else text}

    def reply(index: int, message: Message) -> Message:
        def reasoning(note: str) -> str:
            # Context loses its reasoning at inference too.
            return word(_LOST_EARLIER if index < last_question else note, True) if message["learn"] else word(None)

        def lost(note: str) -> str:
            return word(note, True) if message["learn"] else word(LOST_MESSAGE)

        thought, closed, answer = message["content"].rpartition("</think>")
        content = answer.strip() and lost(_LOST_BESIDE_CALL if "tool_calls" in message else LOST_TEXT)
        if closed:
            thought = thought.rpartition("<think>")[2].strip() and reasoning(_LOST_THINKING)
            content = f"<think>\n{thought}\n</think>\n\n{content}"
        probe = message | {"content": content}
        if "reasoning" in message:
            probe |= dict.fromkeys(REASONING_KEYS, reasoning(_LOST_REASONING))
        if "tool_calls" in message:
            probe["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": {key: lost(_LOST_CALL) for key in ("a", "key")}}}
                for call in message["tool_calls"]
            ]
        return probe

    def tool(schema: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(schema.get("function"), dict):
            return schema
        return schema | {"function": schema["function"] | {"name": word(_LOST_TOOLS)}}

    messages = [reply(at, m) if m["role"] == "assistant" else other_turn(m) for at, m in enumerate(chat.messages)]
    messages = [m | {"name": word(_LOST_NAME)} if "name" in m and m["role"] != "tool" else m for m in messages]
    return replace(chat, messages=messages, tools=chat.tools and [*map(tool, chat.tools)]), words
