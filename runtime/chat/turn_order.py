"""Rewrites a history's turns into an order that a chat template accepts, so that no text and no call is lost.

Most rules apply only if the history has their pattern, and the template refuses or drops a sample of that pattern.
`keeps` renders such a sample, in which each word is a message: a role, `empty` for an empty reply, `call` or `calls`
for the assistant's tool calls, `text+call` for a call with text beside it, and `result` for a tool's result.

The rules run in the order of `_RULES`, since one can produce the pattern of a later one. A rule looks no further ahead
than the next message or the results of a call, unless it says so. So a longer history keeps its cached prefix.
"""

import json
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import pairwise, takewhile, zip_longest

from longdraft.runtime.chat.messages import Message

Messages = list[Message]
Keeps = Callable[[str], bool]  # as `TemplateTraits.keeps`

GO_ON = "Go on."
NO_REPLY = "[No reply.]"
NO_RESULT = "[No result: the call was interrupted.]"


def in_accepted_order(messages: Messages, keeps: Keeps, note: Callable[[str], None]) -> Messages:
    for rule, change in _RULES:
        if (changed := rule(messages, keeps)) != messages:
            note(f"to suit the chat template, {change}")
            messages = changed
    return messages


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _joined(first: Message, second: Message) -> Message:
    """One message with the texts of both, and the role of the first."""
    joined = second | first
    for key in ("content", "reasoning_content"):
        if key in joined:
            joined[key] = "\n\n".join(filter(None, (first.get(key), second.get(key))))
    return joined


def with_last_replies_joined(messages: Messages) -> Messages:
    """If the history ends in several messages of the assistant, they are the start of one reply."""
    count = len(list(takewhile(_is_reply, reversed(messages))))
    return [*messages[:-count], reduce(_joined, messages[-count:])] if count else messages


def _joining(messages: Messages, belong_together: Callable[[Message, Message], bool]) -> Messages:
    result: Messages = []
    for message in messages:
        if result and belong_together(result[-1], message):
            message = _joined(result.pop(), message)
        result.append(message)
    return result


def _is_reply(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _is_system(message: Message) -> bool:
    return message["role"] == "system"


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _consecutive(messages: Messages, start: int, condition: Callable[[Message], bool]) -> Messages:
    """The messages from `start` on, for as long as they meet the condition."""
    return list(takewhile(condition, (messages[index] for index in range(start, len(messages)))))


def _results_after(messages: Messages, index: int) -> Messages:
    return _consecutive(messages, index + 1, lambda message: message["role"] == "tool")


def _results_beside_their_calls(messages: Messages, _: Keeps) -> Messages:
    """Most templates show no ids, so a model can pair results with calls only by their order."""
    result: Messages = []
    index = 0
    while index < len(messages):
        calling = _consecutive(messages, index, lambda message: "tool_calls" in message)
        results = _results_after(messages, index + len(calling) - 1) if calling else []
        taken = calling or [messages[index]]
        result += _paired(calling, results) if results else taken
        index += len(taken) + len(results)
    return result


def _paired(calling: Messages, results: Messages) -> Iterator[Message]:
    """A call gets the result with its id, or else the next result whose id no call has."""
    ids = [call.get("id") for message in calling for call in message["tool_calls"]]
    left = list(results)
    for message in calling:
        yield message
        for call in message["tool_calls"]:
            own = next((each for each in left if each.get("tool_call_id") == call.get("id")), None)
            own = own or next((each for each in left if each.get("tool_call_id") not in ids), None)
            if own is None:
                yield _no_result(call)
                continue
            left.remove(own)
            yield own | {"tool_call_id": call["id"]} if "id" in call else own
    yield from map(_result_as_user_text, left)


def _result_as_user_text(result: Message) -> Message:
    return _user(f"Result of a tool:\n{result['content']}")


def _one_system_message(messages: Messages, keeps: Keeps) -> Messages:
    """A later system message becomes user text in its place. At the front, it would change the cached prefix."""

    def is_kept(previous: Message) -> bool:
        before = {"tool": "system user call result", "user": "system user assistant user"}
        return keeps(f"{before.get(previous['role'], 'system user assistant')} system")

    if not any(map(_is_system, messages[1:])):
        return messages
    leading = len(_consecutive(messages, 0, _is_system))
    keeps_any = keeps("system user assistant system user")
    result = messages[:leading]
    if leading > 1 and not (keeps_any and keeps("system system user")):
        result = _joining(result, lambda *_: True)
    follows_system = False
    for message in messages[leading:]:
        is_moved = _is_system(message) and not (keeps_any and is_kept(result[-1]))
        if is_moved:
            message = message | {"role": "user"}
        if (is_moved or follows_system) and result[-1]["role"] == message["role"] == "user":
            message = _joined(result.pop(), message)
        result.append(message)
        follows_system = is_moved
    return result


def _calls_as_text(messages: Messages, keeps: Keeps) -> Messages:
    def as_text(message: Message) -> Message:
        if "tool_calls" not in message or keeps("user call result assistant user"):
            return message
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"])
        return _joined(_without_calls(message), {"content": "\n".join(calls)})

    return list(map(as_text, messages))


def _results_as_user_text(messages: Messages, keeps: Keeps) -> Messages:
    """For results that follow no call."""
    result: Messages = []
    follows_call = False
    for message in messages:
        if message["role"] != "tool":
            follows_call = "tool_calls" in message
        elif not (follows_call or (keeps("user assistant result result assistant user") and keeps("user result"))):
            message = _result_as_user_text(message)
        result.append(message)
    return result


def _missing_results(messages: Messages, keeps: Keeps) -> Messages:
    result = []
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        result.append(message)
        is_unanswered = "tool_calls" in message and following and following["role"] != "tool"
        if is_unanswered and not (keeps("user call user") and keeps("user call assistant user")):
            result += [_no_result(call) for call in message["tool_calls"]]
    return result


def _no_result(call: Message) -> Message:
    return {"role": "tool", "tool_call_id": call.get("id"), "content": NO_RESULT}


def _one_call_in_a_message(messages: Messages, keeps: Keeps) -> Messages:
    result: Messages = []
    index = 0
    while index < len(messages):
        message, results = messages[index], []
        if len(message.get("tool_calls", ())) > 1 and not keeps("user calls result result assistant user"):
            results = _results_after(messages, index)
            result += _call_by_call(message, results)
        else:
            result.append(message)
        index += 1 + len(results)
    return result


def _call_by_call(message: Message, results: Messages) -> Iterator[Message]:
    for call, own in zip_longest(message["tool_calls"], results):
        yield message | {"tool_calls": [call]}
        yield own or _no_result(call)
        message = {"role": "assistant", "content": ""}


def _text_before_its_calls(messages: Messages, keeps: Keeps) -> Messages:
    """gpt-oss's template drops the text beside a call once a reply follows. So this rule looks for the last reply."""
    last_reply = max((index for index, message in enumerate(messages) if _is_reply(message)), default=-1)
    result: Messages = []
    for index, message in enumerate(messages):
        sample = "user text+call result assistant user" if index < last_reply else "user text+call result"
        if "tool_calls" in message and message["content"] and not keeps(sample):
            result.append(_without_calls(message))
            if not keeps("user assistant call result assistant user"):
                result.append(_user(GO_ON))
            message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
        result.append(message)
    return result


def _one_reply_in_a_row(messages: Messages, keeps: Keeps) -> Messages:
    def belong_together(first: Message, second: Message) -> bool:
        return _is_reply(first) and _is_reply(second) and not keeps("user assistant assistant user")

    return _joining(messages, belong_together)


def _user_between_reply_and_call(messages: Messages, keeps: Keeps) -> Messages:
    result = messages[:1]
    for previous, message in pairwise(messages):
        if _is_reply(previous) and "tool_calls" in message and not keeps("user assistant call result assistant user"):
            result.append(_user(GO_ON))
        result.append(message)
    return result


def _user_text_in_results(messages: Messages, keeps: Keeps) -> Messages:
    def belong_together(first: Message, second: Message) -> bool:
        return (first["role"], second["role"]) == ("tool", "user") and not keeps("user call result user")

    return _joining(messages, belong_together)


def _system_as_user_text(messages: Messages, keeps: Keeps) -> Messages:
    """Mistral Nemo's template shows the system message only if the user speaks last. So this rule looks at the end."""
    if not _is_system(messages[0]):
        return messages
    turns = {"tool": "user call result", "assistant": "user assistant"}.get(messages[-1]["role"], "user")
    if keeps(f"system {turns if keeps(turns) else 'user'}"):
        return messages
    system, rest = _user(messages[0]["content"]), messages[1:]
    return [_joined(system, rest[0]), *rest[1:]] if rest and rest[0]["role"] == "user" else [system, *rest]


def _one_user_in_a_row(messages: Messages, keeps: Keeps) -> Messages:
    def belong_together(first: Message, second: Message) -> bool:
        return first["role"] == second["role"] == "user" and not keeps("user user assistant user")

    return _joining(messages, belong_together)


def _user_first(messages: Messages, keeps: Keeps) -> Messages:
    start = len(_consecutive(messages, 0, _is_system))
    if start == len(messages):
        is_kept = keeps("system")
    elif "tool_calls" in messages[start]:
        is_kept = keeps("call result assistant user") and keeps("system call result")
    else:
        is_kept = messages[start]["role"] == "user" or (keeps("assistant user") and keeps("system assistant"))
    return messages if is_kept else [*messages[:start], _user(GO_ON), *messages[start:]]


def _no_empty_reply(messages: Messages, keeps: Keeps) -> Messages:
    def is_refused(message: Message) -> bool:
        return _is_reply(message) and not message["content"] and not keeps("user empty user")

    return [message | {"content": NO_REPLY} if is_refused(message) else message for message in messages]


_RULES = (
    (_results_beside_their_calls, "each tool call gets one result, in the order of the calls"),
    (_one_system_message, "later system messages are joined to the first, or given as the user's"),
    (_calls_as_text, "earlier tool calls are given as text"),
    (_results_as_user_text, "results of tools are given as the user's text"),
    (_missing_results, "a tool call with no result is marked as interrupted"),
    (_one_call_in_a_message, "parallel tool calls are given one after another"),
    (_text_before_its_calls, "text beside a tool call is given as a message of its own"),
    (_one_reply_in_a_row, "consecutive messages of the assistant are joined"),
    (_user_between_reply_and_call, f'"{GO_ON}" is put between a reply and a tool call'),
    (_user_text_in_results, "a user's message after a tool's result is joined to that result"),
    (_system_as_user_text, "the system message is given as the user's"),
    (_one_user_in_a_row, "consecutive messages of the user are joined"),
    (_user_first, f'the user opens the conversation with "{GO_ON}"'),
    (_no_empty_reply, "an empty reply is replaced by a placeholder"),
)
