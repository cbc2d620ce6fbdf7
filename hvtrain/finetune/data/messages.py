"""A chat as people store it, brought to the one form that a chat template takes."""

import json
import re
from typing import Any

from hvtrain.errors import InputError

MAX_MESSAGES = 2_000

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_USUAL_NAME = {"from": "role", "value": "content", "human": "user", "gpt": "assistant"}  # ShareGPT
_CHAT_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""", re.IGNORECASE)
_SURROGATE = re.compile("[\ud800-\udfff]")
_SHAPE = 'a list such as [{"role": "user", "content": "Hi"}, ...]'


def text_of(value: Any, where: str) -> str:
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise InputError(f"{where} is {value!r:.60}. It must be text, in double quotes.")
    if _SURROGATE.search(value):
        raise InputError(f"{where} holds half of a character, as a cut emoji leaves. Remove it.")
    return value


def is_chat(value: Any) -> bool:
    if isinstance(value, str):
        return _CHAT_IN_A_CELL.match(value) is not None
    return isinstance(value, list)


def list_of(value: Any, where: str) -> list[Any]:
    """A table's cell holds a list as JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(
                f"{where} is {value!r:.60}, which is not JSON. Write it with json.dumps."
            ) from None
    if not isinstance(value, list):
        raise InputError(f"{where} is {value!r:.60}. It must be a list, [...].")
    return value


def messages_of(value: Any, where: str) -> list[Message]:
    items = list_of(value, where)
    if len(items) > MAX_MESSAGES:
        raise InputError(f"{where} is over the limit of {MAX_MESSAGES:,} messages. Divide it.")
    return [_message(item, f"{where}[{number}]") for number, item in enumerate(items)]


def _message(item: Any, where: str) -> Message:
    if not isinstance(item, dict):
        raise InputError(f"{where} is {item!r:.60}. A chat is {_SHAPE}.")
    # Parquet gives every message the keys that any has.
    message = {_usual(key): value for key, value in item.items() if value is not None}
    if "role" not in message:
        raise InputError(f"{where} has no role, only {list(item)!r:.100}. A chat is {_SHAPE}.")
    role = _usual(str(message["role"]))
    if role not in _ROLES:
        raise InputError(
            f"{where} has the role {message['role']!r:.60}. Use one of {', '.join(_ROLES)}."
        )
    if "content" not in message and "tool_calls" not in message:
        raise InputError(f"{where} has no content. Give it some, or remove the message.")
    content = message.get("content", "")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    content = text_of(content, f"{where}.content")
    if role == "assistant" and not content.strip() and not message.get("tool_calls"):
        raise InputError(f"{where} is an empty answer. Write one, or remove the row.")
    return message | {"role": role, "content": content}


def _usual(name: str) -> str:
    name = name.strip().lower()
    return _USUAL_NAME.get(name, name)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
