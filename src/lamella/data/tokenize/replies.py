"""Where the replies are in a conversation that a stock chat template has rendered.

Rendering turn by turn would not do, since many templates rewrite earlier turns once later ones exist. So the
conversation is rendered whole, and once more with marks around everything that the assistant did not write. A reply
lies between two marks: it starts after the generation prompt, and ends with the first stop token after its own words.
Nothing that a message contains can move those bounds into another message.
"""

import json
import re
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import count, groupby
from typing import NamedTuple

from lamella.data.read.rows import BadRow
from lamella.data.tokenize.chat import Template, shared
from lamella.data.tokenize.messages import IMAGE, Message
from lamella.data.tokenize.probes import LOST_MESSAGE, LOST_SYSTEM, LOST_TEXT, WORD, probe_of, shape_of
from lamella.data.tokenize.shapes import Chat

Span = tuple[int, int]

# Letters and digits pass unchanged through trimming and JSON escaping.
_MARK = "Zq8v1Lm4x"
_MARKS = re.compile(rf"{_MARK}([oc])(\d+)z")
_MOST_SURVEYS = 4096
_NO_STOP = "rows have a reply that gets no end token from the chat template, so it does not teach the model to stop"


class _Reply(NamedTuple):
    """From where the model starts to write to where the next message's content starts."""

    messages: range  # several, if the template merges them
    start: int
    end: int


class _Survey(NamedTuple):
    """What a conversation's probe shows."""

    notes: list[str]
    tails: dict[range, str]  # by reply: what follows its own words


class ChatRenderer:
    def __init__(self, template: Template, notes: list[str]) -> None:
        self.template, self.notes = template, notes
        self.used_stops: set[str] = set()
        """The stops that have ended a learned reply."""
        self._stop = re.compile("|".join(map(re.escape, sorted(template.stops, key=len, reverse=True))) or "(?!)")
        self._surveys: dict[Hashable, _Survey] = {}

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """The whole conversation's text, and the spans of characters to learn."""
        if not chat.messages:
            return "", []
        try:
            text, replies, missing = self._locate(chat)
        except BadRow as refusal:
            if not (self.template.corrected and any("tool_calls" in message for message in chat.messages)):
                raise
            try:
                text, replies, missing = self._locate(chat := _with_call_ids(chat))
            except BadRow:
                raise refusal from None
        survey = self._survey(chat) if self.template.corrected else _Survey([], {})
        self.notes += survey.notes + missing
        spans: list[Span] = []
        for reply in replies:
            tail, last = survey.tails.get(reply.messages), chat.messages[reply.messages[-1]]
            if tail is not None and chat.add_stop and last is chat.messages[-1] and not self._stop.search(tail):
                text, tail = self._with_stop(text, tail, last)
                reply = reply._replace(end=len(text))
            span = reply.start, self._end(text, reply, tail, last)
            own = chat.messages[reply.messages.start : reply.messages.stop]
            for message in own:
                if not (survey.notes or _shows(text, span, message)):
                    self.notes.append(LOST_TEXT)
            spans += _without_context(text, span, own)
        return text, spans

    def _survey(self, chat: Chat) -> _Survey:
        if known := self._surveys.get(shape := shape_of(chat)):
            return known
        probe, words = probe_of(chat)
        try:
            text, replies, _ = self._locate(probe)
        except BadRow:  # The template refuses the made-up texts, so only the row's own are checked.
            text, replies, words = "", [], []
        wanted = {word.text for word in words if word.is_learned}
        tails, shown = {}, set(WORD.findall(text)) - wanted
        for reply in replies:
            own = [found for found in WORD.finditer(text, reply.start, reply.end) if found[0] in wanted]
            shown.update(found[0] for found in own)
            tails[reply.messages] = text[own[-1].end() if own else reply.start : reply.end]
        notes = [word.note for word in words if word.note and word.text not in shown]
        if len(self._surveys) >= _MOST_SURVEYS:
            self._surveys.clear()
        self._surveys[shape] = _Survey(list(dict.fromkeys(notes)), tails)
        return self._surveys[shape]

    def _with_stop(self, text: str, tail: str, reply: Message) -> tuple[str, str]:
        """Some templates end a reply only by the next turn's tag. The last reply must learn to write that too."""
        at_end, mid_way = self.template.after_call if "tool_calls" in reply else self.template.after_text
        common = shared(at_end, mid_way)
        if not (stop := self._stop.search(mid_way)) or stop.start() < common or not text.endswith(at_end[common:]):
            return text, tail
        return text.removesuffix(at_end[common:]) + mid_way[common : stop.end()], stop[0]

    def _end(self, text: str, reply: _Reply, tail: str | None, last: Message) -> int:
        """The reply's own text may hold stops, so its stop is counted from the back."""
        stops = list(self._stop.finditer(text, reply.start, reply.end))
        from_back = 1 if tail is None else len(self._stop.findall(tail))
        if 0 < from_back <= len(stops):
            self.used_stops.add(stops[-from_back][0])
            return stops[-from_back].end()
        self.notes.append(_NO_STOP)
        header = self.template.after_text.mid_way
        if tail is not None and reply.end < len(text):
            closing = self.template.after_call.at_end if "tool_calls" in last else ""
            header = tail[shared(closing, tail) :]
        return reply.start + len(text[reply.start : reply.end].removesuffix(header))

    def _locate(self, chat: Chat) -> tuple[str, list[_Reply], list[str]]:
        """The text, its learned replies, and a note for each message that it lacks."""
        learn = [message["learn"] for message in chat.messages]
        messages = [self._presented(message) for message in chat.messages]
        if not any(learn):
            return self.template.render(replace(chat, messages=messages), prompt=chat.prompt)[0], [], []
        marked = Chat([_marked(*each) for each in enumerate(messages)], chat.tools, chat.template_options)
        marked_text, text = self.template.render(marked, messages)
        pieces = _MARKS.split(marked_text)  # text, then for each mark: its side, its message, more text
        if "".join(pieces[::3]) != text:
            raise BadRow("the replies cannot be located, because the chat template rewrites a message's content")
        after: dict[int, Span] = {-1: (0, len(pieces[0]))}  # by message: from its end to the next message's start
        at = len(pieces[0])
        for side, index, piece in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
            if side == "c":
                after[int(index)] = (at, at + len(piece))
            at += len(piece)
        missing = [
            LOST_SYSTEM if message["role"] == "system" else LOST_MESSAGE
            for index, message in enumerate(messages)
            if index not in after and message["role"] != "assistant" and message["content"].strip()
        ]
        replies: list[_Reply] = []
        for is_reply, group in groupby(range(len(messages)), lambda index: messages[index]["role"] == "assistant"):
            run = list(group)
            if is_reply and any(learn[index] for index in run):
                replies += self._split(text, self._gap(text, after, marked, run[0]), run, learn)
        return text, replies, missing

    def _presented(self, message: Message) -> Message:
        message = message.copy()
        del message["learn"]
        message.pop("context", None)
        if "tool_calls" not in message:
            return message
        if self.template.call_style is None:
            raise BadRow("the model's chat template cannot show tool calls; choose one that can with --chat-template")
        return self.template.call_style.apply(message)

    def _gap(self, text: str, after: dict[int, Span], marked: Chat, first: int) -> Span:
        """From where the model starts to write a run of replies to where the next message's content starts."""
        previous, template = first - 1, self.template
        anchor = previous
        while anchor not in after:
            anchor -= 1
        if anchor < previous and any(message["role"] == "assistant" for message in marked.messages[anchor + 1 : first]):
            role = marked.messages[previous]["role"]
            raise BadRow(f"the chat template leaves out a {role} message; choose another with --chat-template")
        start, end = after[anchor]
        matched = 0
        if anchor == previous >= 0:
            expected = template.after_question
            if marked.template_options or not text.startswith(expected, start):
                (prompt,) = template.render(replace(marked, messages=marked.messages[:first]), prompt=True)
                expected = _MARKS.split(prompt)[-1]
            matched = len(expected) if text.startswith(expected, start, end) else shared(expected, text[start:end])
            if matched == len(expected):
                return start + matched, end
        header = text.find(template.header, start, end)
        if header < 0 and not matched:
            raise BadRow("a reply cannot be located, because the chat template writes no header before it")
        return max(start + matched, header + len(template.header) if header >= 0 else 0), end

    def _split(self, text: str, gap: Span, run: list[int], learn: list[bool]) -> list[_Reply]:
        """The learned ones among consecutive replies."""
        (start, end), header = gap, self.template.header
        if len(run) == 1:
            return [_Reply(range(run[0], run[0] + 1), start, end)]
        if header:
            headers = [start + match.start() for match in re.finditer(re.escape(header), text[start:end])]
            if len(headers) == len(run) - 1:
                bounds = zip(run, [start, *(at + len(header) for at in headers)], [*headers, end], strict=True)
                return [_Reply(range(index, index + 1), first, last) for index, first, last in bounds if learn[index]]
        if not all(learn[index] for index in run):
            raise BadRow("the chat template merges consecutive replies, of which only some are to be learned")
        return [_Reply(range(run[0], run[-1] + 1), start, end)]


def _shows(text: str, span: Span, reply: Message) -> bool:
    """A probe's words are short and plain, so it cannot show that a template cuts or rewrites a text."""
    answer = reply["content"].rpartition("</think>")[2].strip()
    if text.find(answer, *span) >= 0:
        return True
    return answer in text or json.dumps(answer, ensure_ascii=False)[1:-1] in text


def _without_context(text: str, span: Span, replies: list[Message]) -> Iterator[Span]:
    """The span, less the parts of its replies that the row marks as context."""
    start, end = span
    for reply in replies:
        if "context" not in reply:
            continue
        content = reply["content"]
        if (found := text.rfind(content.strip(), start, end)) < 0:
            raise BadRow("the chat template rewrites a reply of which only a part is to be learned")
        origin = found - (len(content) - len(content.lstrip()))
        for first, last in reply["context"]:
            if origin + first > start:
                yield start, origin + first
            start = max(start, min(origin + last, found + len(content.strip())))
    yield start, end


def _with_call_ids(chat: Chat) -> Chat:
    """Some templates need each call to have an id of nine letters and digits, and its result to name both."""
    ids = (f"call{number:05}" for number in count(1))
    messages, unanswered = [], list[tuple[Message, str]]()
    for message in chat.messages:
        if "tool_calls" in message:
            unanswered = [(call, next(ids)) for call in message["tool_calls"]]
            message = message | {"tool_calls": [call | {"id": new} for call, new in unanswered]}
        elif message["role"] == "tool" and unanswered:
            given = [call.get("id") for call, _ in unanswered]
            wanted = message.get("tool_call_id")
            call, new = unanswered.pop(given.index(wanted) if wanted in given else 0)
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": new}
        messages.append(message)
    return replace(chat, messages=messages)


def _marked(index: int, message: Message) -> Message:
    """The marks go inside what templates look for at the ends of a message: whitespace, images, a tool's tags."""
    content = message["content"]
    if message["role"] == "assistant" or (message["role"] == "system" and not content.strip()):
        return message
    text = content.replace(IMAGE, " ")
    start = len(text) - len(text.lstrip().removeprefix("<tool_response>"))
    end = max(start, len(text.rstrip().removesuffix("</tool_response>")))
    opening, closing = f"{_MARK}o{index}z", f"{_MARK}c{index}z"
    return message | {"content": content[:start] + opening + content[start:end] + closing + content[end:]}
