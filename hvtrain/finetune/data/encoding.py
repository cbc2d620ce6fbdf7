"""From a row to its tokens, and which of them are to be learnt."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hvtrain.errors import InputError
from hvtrain.finetune.data.messages import Message, is_chat, list_of, messages_of, text_of
from hvtrain.finetune.options import FinetuneOptions


class Tokens(NamedTuple):
    ids: list[int]
    is_label: list[bool]


# One sequence; for DPO, the chosen one and the rejected one.
Example = list[Tokens]


class NoTemplateError(InputError):
    """It is the model's lack, and so the same for every row."""


class Encoder:
    def __init__(self, tokenizer: Any, options: FinetuneOptions) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._markers = [
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        ]
        self._wraps_texts = options.use_chat_template
        if self._wraps_texts is None:
            self._wraps_texts = tokenizer.chat_template is not None

    def encode(self, form: str, row: dict[str, Any], place: str) -> list[Example]:
        """They are not yet cut to max_length."""
        if form == "texts":
            return [[self._text(row, place)]]
        if form == "chats":
            messages = messages_of(row["messages"], f"{place}: messages")
            return [[tokens] for tokens in self._chat([], messages, row, place)]
        if form == "completions":
            return [[tokens] for tokens in self._answer(row, "completion", place)]
        return [self._pair(row, place)]

    def _text(self, row: dict[str, Any], place: str) -> Tokens:
        if "text" not in row:
            return Tokens([], [])
        ids = self._plain_ids(self._ended(text_of(row["text"], f"{place}: text")))
        return _labelled_from(0, ids)

    def _pair(self, row: dict[str, Any], place: str) -> Example:
        if is_chat(row["chosen"]) and is_chat(row["rejected"]):
            row = _with_shared_start_as_prompt(row, place)
        if "prompt" not in row:
            raise InputError(f"{place} has no prompt. Add one, or remove the row.")
        pair = [*self._answer(row, "chosen", place), *self._answer(row, "rejected", place)]
        if len(pair) != 2:
            raise InputError(
                f"{place}: chosen and rejected must each be one answer under this model's chat "
                "template. Move the earlier turns into the prompt."
            )
        # A token may join the prompt's end to one answer only. Both then count from there.
        start = min(tokens.is_label.index(True) for tokens in pair)
        for tokens in pair:
            own = tokens.is_label.index(True)
            tokens.is_label[start:own] = [True] * (own - start)
        return pair

    def _answer(self, row: dict[str, Any], column: str, place: str) -> list[Tokens]:
        if is_chat(row["prompt"]) or is_chat(row[column]) or self._wraps_texts:
            prompt = _as_messages(row["prompt"], "user", f"{place}: prompt")
            answer = _as_messages(row[column], "assistant", f"{place}: {column}")
            self._refuse_a_second_template(row["prompt"], place)
            return self._chat(prompt, answer, row, place)
        if unused := row.keys() & {"system", "tools"}:
            raise InputError(
                f"{place}: {min(unused)} needs a chat template, and none is in use. Make it a "
                "part of the prompt."
            )
        start = text_of(row["prompt"], f"{place}: prompt")
        ids = self._plain_ids(self._ended(start + text_of(row[column], f"{place}: {column}")))
        return [_labelled_from(_shared_length(self._plain_ids(start), ids), ids)]

    def _chat(
        self, prompt: list[Message], rest: list[Message], row: dict[str, Any], place: str
    ) -> list[Tokens]:
        """Each answer in `rest` is learnt after just the tokens that it would follow in use.

        That is one sequence, unless the template rewrites earlier turns, as by dropping thoughts.
        """
        messages = prompt + rest
        if "system" in row and messages[0]["role"] != "system":
            messages = _as_messages(row["system"], "system", f"{place}: system") + messages
        tools = None
        if "tools" in row:
            tools = list_of(row["tools"], f"{place}: tools") or None
        # An answer that opens the chat is a greeting, which follows nothing.
        turns = range(max(len(messages) - len(rest), 1), len(messages))
        answers = [turn for turn in turns if _is_to_learn(messages[turn])]
        if not answers:
            raise InputError(
                f"{place} is a chat with no answer. Add a message with the role assistant, or "
                "remove the row."
            )
        sequences: list[Tokens] = []
        for turn in answers:
            tokens = self._last_turn(messages[: turn + 1], tools, place)
            is_past_the_end = tokens.is_label.index(True) >= self._options.max_length
            if sequences and tokens.ids[: len(sequences[-1].ids)] == sequences[-1].ids:
                earlier = sequences.pop()
                tokens.is_label[: len(earlier.ids)] = earlier.is_label
            sequences.append(tokens)
            if is_past_the_end:
                break
        return sequences

    def _last_turn(self, messages: list[Message], tools: Any, place: str) -> Tokens:
        asked = self._render(messages[:-1], tools, place, add_generation_prompt=True)
        answered = self._render(messages, tools, place)
        if not answered.startswith(asked):
            # Only the words that open an answer may differ, or the question would be learnt.
            bare = self._render(messages[:-1], tools, place)
            if not answered.startswith(asked[: _shared_length(asked, bare)].rstrip()):
                raise InputError(
                    f"{place}: the model's chat template rewrites the question once it is "
                    "answered, so the answer cannot be told from it. Some do so for a system "
                    "message: make it a part of the first user's message."
                )
        content = messages[-1]["content"].strip()
        if content not in answered:  # which may only mean that its thoughts are set apart
            emptied = [*messages[:-1], messages[-1] | {"content": ""}]
            if self._render(emptied, tools, place) == answered:
                raise InputError(
                    f"{place}: the model's chat template leaves the answer out. Put another "
                    "chat_template.jinja in the model's folder."
                )
        elif content and answered.rstrip().endswith(content):  # GLM's closes no turn
            answered = self._ended(answered)
        asked_ids, ids = self._tokenizer(
            [asked, answered], add_special_tokens=False, verbose=False
        )["input_ids"]
        start = _shared_length(asked_ids, ids)
        if start == len(ids):
            raise InputError(
                f"{place}: the answer gives no token. Write it as `content`, or remove the row."
            )
        return _labelled_from(start, ids)

    def _render(self, messages: list[Message], tools: Any, place: str, **options: Any) -> str:
        if self._tokenizer.chat_template is None:
            raise NoTemplateError(
                f"{place} needs a chat template, and {self._options.pretrained_model} has none. "
                "Name the model's instruct version, put a chat_template.jinja in its folder, or "
                "give plain text as prompt and completion."
            )
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, **options
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"{place}: the model's chat template says {str(error)!r:.200}. Change the chat to "
                "suit it, or remove the row."
            ) from None

    def _refuse_a_second_template(self, prompt: Any, place: str) -> None:
        if self._options.use_chat_template is not None or is_chat(prompt):
            return
        start = str(prompt).lstrip()
        if marker := next(filter(start.startswith, self._markers), None):
            raise InputError(
                f"{place}: the prompt begins with {marker}, so it seems to be in a chat template "
                "already. Set use_chat_template to false, or to true to apply it all the same."
            )

    def _ended(self, text: str) -> str:
        """Without that token, the model would not learn to stop."""
        end = self._tokenizer.eos_token or ""
        return text.removesuffix(end) + end

    def _plain_ids(self, text: str) -> list[int]:
        """With the token that the model's texts begin with, once."""
        tokenizer = self._tokenizer
        ids = tokenizer(text, verbose=False)["input_ids"]
        if ids[:2] == [tokenizer.bos_token_id] * 2:
            ids = ids[1:]
        if ids[-2:] == [tokenizer.eos_token_id] * 2:  # some tokenizers add that one too
            ids = ids[:-1]
        return ids


def _with_shared_start_as_prompt(row: dict[str, Any], place: str) -> dict[str, Any]:
    """Many sets of preferences hold two whole chats, with or without a copy of the prompt."""
    chosen = messages_of(row["chosen"], f"{place}: chosen")
    rejected = messages_of(row["rejected"], f"{place}: rejected")
    shared = _shared_length(chosen[:-1], rejected[:-1])
    if not any(message["role"] == "user" for message in chosen[:shared]):
        return row
    prompt = chosen[:shared]
    if is_chat(row.get("prompt")) and chosen[0]["role"] == "assistant":  # they go on from it
        prompt = messages_of(row["prompt"], f"{place}: prompt") + prompt
    return row | {"prompt": prompt, "chosen": chosen[shared:], "rejected": rejected[shared:]}


def _as_messages(value: Any, role: str, where: str) -> list[Message]:
    if is_chat(value):
        return messages_of(value, where)
    return [{"role": role, "content": text_of(value, where)}]


def _is_to_learn(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _labelled_from(start: int, ids: list[int]) -> Tokens:
    start = max(start, 1)  # nothing predicts the first token
    return Tokens(ids, [place >= start for place in range(len(ids))])


def _shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))
