"""Messages to the ids of a prompt, and sampled ids to a message.

A prompt is what the model's chat template writes. Where that has an earlier reply with the same thinking, content and
calls as were sampled, the reply keeps its sampled ids, however the template would have spelt it.
"""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from tidemill.chat.context import ContextGuard
from tidemill.chat.extension import added_since, before_next_message
from tidemill.chat.messages import assistant_message
from tidemill.chat.options import ChatOptions
from tidemill.chat.renderer import Rendered, Renderer
from tidemill.chat.targets import target
from tidemill.chat.template import ASKED, Template
from tidemill.chat.turns import EarlierTurn
from tidemill.core.errors import InputError
from tidemill.core.experience import Message

# How much of the text before is tokenised with a continuation, so that it doesn't get the space that starts a text.
_CONTEXT = 32


class Prompt(NamedTuple):
    tokens: list[int]
    text: str
    """With earlier replies as they were sampled."""
    rendered: str
    """With earlier replies as the template writes them."""
    opening: str
    """The start of the reply, where the prompt has it."""
    is_continued: bool = False
    """Whether that is the chat's final message."""


class Response(NamedTuple):
    text: str
    """With its special tokens, except those for the start, the end, padding and the unknown. It has no stop string."""
    message: Message
    call_error: str | None


class ChatCodec:
    def __init__(self, tokenizer: Any, end_ids: Collection[int], context_length: int | None = None) -> None:
        """`end_ids` are those that the model's files name. Text far beyond the context raises `ContextExceeded`."""
        self._guard = ContextGuard(tokenizer, context_length) if context_length else None
        self._tokenizer, self._stated_ends = tokenizer, frozenset(end_ids)
        self._silent_ids = {tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id}
        self._templates = {is_used: Template(tokenizer, is_used=is_used) for is_used in (True, False)}

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """With the tokens that end a turn in the template, which a base model's or a copy's files may not name."""
        template, added = self._templates[True], self._added
        ends = self._stated_ends | self._format_ends
        closings = {added.get(each.closing) for each in template.thinking}
        for text in template.after_answer:
            if ends.isdisjoint(tokens := self._encode(text.lstrip())):
                ends |= {*tokens[:1]}.intersection(added.values()).difference(closings)
        return ends

    def renderer(self, options: ChatOptions) -> Renderer:
        return Renderer(self._templates[options.apply_chat_template], options)

    def prompt(self, messages: Sequence[Message], options: ChatOptions, earlier: EarlierTurn | None = None) -> Prompt:
        renderer = self.renderer(options)
        (text, opening), is_continued = renderer.prompt(messages), renderer.continues(messages)
        if earlier and (added := added_since(earlier, renderer, messages, text)) is not None:
            shown = earlier.prompt + earlier.response + added
            return Prompt(self._extend(earlier, added), shown, text, opening, is_continued)
        return Prompt(self._encode_prompt(text, renderer.template), text, text, opening, is_continued)

    def text_prompt(self, text: str) -> Prompt:
        """Raw text, to which no template is applied."""
        opening = self.renderer(ChatOptions()).opening_of_text(text)
        return Prompt(self._encode_prompt(text, self._templates[False]), text, text, opening)

    def check_excerpt(self, excerpt: str | Sequence[Message], options: ChatOptions) -> None:
        """Raises `ContextExceeded` if even this part of a prompt is far beyond the context."""
        with contextlib.suppress(InputError):  # the template may take the whole, and otherwise reports it then
            text = excerpt if isinstance(excerpt, str) else self.renderer(options).prompt(excerpt).text
            if self._guard:
                self._guard.check(text)

    def response(
        self,
        tokens: Sequence[int],
        options: ChatOptions,
        opening: str = "",
        *,
        stop: Sequence[str] = (),
        is_cut: bool = False,
        position: int = 0,
    ) -> Response:
        """`opening` is the prompt's, and `position` the reply's in its chat. The message has only what was sampled."""
        text = self.text_of(tokens)
        at, stopped_by = min(((at, each) for each in stop if (at := text.find(each)) >= 0), default=(len(text), ""))
        return self.read(text[:at], options, opening, stopped_by=stopped_by, is_cut=is_cut, position=position)

    def text_of(self, tokens: Sequence[int]) -> str:
        """What sampled ids say, as in `Response.text`."""
        said = tokens[:-1] if tokens and tokens[-1] in self.end_ids else tokens
        return self.decode([token for token in said if token not in self._silent_ids])

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def read(
        self,
        text: str,
        options: ChatOptions,
        opening: str = "",
        *,
        stopped_by: str = "",
        is_cut: bool = False,
        position: int = 0,
    ) -> Response:
        renderer, tools = self.renderer(options), None if options.tool_choice == "none" else options.tools or None
        reply = renderer.parser.parse(opening + text, tools, is_cut=is_cut, thinks_first=options.is_constrained)
        if stopped_by and reply.error:  # the stop string may be the call's own closing tag
            closed = renderer.parser.parse(opening + text + stopped_by, tools)
            reply = closed if closed.calls else reply
        reasoning, content = reply.reasoning or "", reply.content
        if opening:
            given = renderer.parser.parse(opening)
            reasoning = reasoning.removeprefix(given.reasoning or "").lstrip()
            content = content.removeprefix(given.content if content == opening + text else given.content.strip())
        return Response(text, assistant_message(content, reasoning, reply.calls, position), reply.error)

    def demonstration(
        self, messages: Sequence[Message], reply: Message, options: ChatOptions, earlier: EarlierTurn | None = None
    ) -> tuple[Prompt, list[int]]:
        """A prompt, and the ids that the model would have to sample to give this reply, with their end token."""
        renderer, prompt = self.renderer(options), self.prompt(messages, options, earlier)
        dropped, text = target(renderer, messages, reply, Rendered(prompt.rendered, prompt.opening))
        if dropped:
            shorter, at = prompt.text.removesuffix(dropped), len(prompt.tokens) - len(self._encode(dropped))
            is_whole = self.decode(prompt.tokens[at:]) == dropped
            tokens = prompt.tokens[:at] if is_whole else self._encode_prompt(shorter, renderer.template)
            prompt = Prompt(tokens, shorter, prompt.rendered.removesuffix(dropped), "")
        tokens = self._encode_after(prompt.text, text)
        if not (ends := [index for index, token in enumerate(tokens) if token in self.end_ids]):
            # Some templates end a turn with the token that starts the next.
            following = self._encode(before_next_message(renderer, reply).lstrip())[:1]
            usable = [*following, self._tokenizer.eos_token_id, *sorted(self.end_ids)]
            return prompt, tokens + [token for token in usable if token in self.end_ids][:1]
        while ends[1:] and not self.decode(tokens[ends[-2] + 1 : ends[-1]]).strip():
            ends.pop()
        return prompt, tokens[: ends[-1] + 1]

    def misread(self, options: ChatOptions) -> str | None:
        """The content that is read where the template writes the answer "Yes.", if that is another."""
        template, options = self.renderer(options).template, replace(options, tools=(), chat_template_kwargs={})
        for reasoning in {"", "Well." if template.takes_reasoning else ""}:
            with contextlib.suppress(InputError):  # it is reported with the first row that meets it
                prompt, tokens = self.demonstration([ASKED], assistant_message("Yes.", reasoning), options)
                if (content := self.response(tokens, options, prompt.opening).message["content"].strip()) != "Yes.":
                    return content
        return None

    def _extend(self, earlier: EarlierTurn, added: str) -> list[int]:
        tokens = earlier.tokens
        if tokens[-1] not in self.end_ids:
            return [*tokens, *self._encode_after(earlier.response, added)]
        # What the template has before the end token may be white space, or a tag that the model has written already.
        before, end, after = added.partition(self.decode(tokens[-1:]))
        following = self._encode(end + after if end and earlier.response.rstrip().endswith(before.strip()) else added)
        if following[:1] == self._plain_end and tokens[-1] not in self._format_ends:  # any end token stands for it
            return [*tokens, *following[1:]]
        # One that says what comes next takes the place of the model's. If the template has none, the model's stays.
        is_closed = not following or following[0] in self.end_ids or following[0] in self._added.values()
        return [*tokens[:-1], *following] if is_closed else [*tokens, *self._encode_after(end, added)]

    def _encode_prompt(self, text: str, template: Template) -> list[int]:
        """A template writes its own start token, and a prompt that was templated elsewhere may have lost it."""
        tokens, start = self._encode(text), self._tokenizer.bos_token_id
        if template.source:
            wants_start = start is not None and template.around_question[0].startswith(self._tokenizer.bos_token)
            return [start, *tokens] if wants_start and tokens[:1] != [start] else tokens
        return tokens if tokens[: len(self._text_start)] == self._text_start else [*self._text_start, *tokens]

    def _encode_after(self, before: str, text: str) -> list[int]:
        context = self._encode(before := before[-_CONTEXT:])
        joint = self._encode(before + text)
        return joint[len(context) :] if joint[: len(context)] == context else self._encode(text)

    @cached_property
    def _format_ends(self) -> set[int]:
        """The end tokens that belong to the format of calls."""
        template = self._templates[True]
        own = template.calls.format.end_tokens if template.calls.format else ()
        return {self._added[token] for token in own if token in self._added and token in template.source}

    @cached_property
    def _plain_end(self) -> list[int] | None:
        """The end token that follows an answer in the template, whether or not more messages do."""
        last, followed = (self._encode(text.lstrip())[:1] for text in self._templates[True].after_answer)
        return last if last == followed and self.end_ids.intersection(last) else None

    @cached_property
    def _text_start(self) -> list[int]:
        """What the tokenizer puts before any text."""
        with_special = self._tokenizer.encode("a")
        return with_special[: with_special.index(self._encode("a")[0])]

    @cached_property
    def _added(self) -> dict[str, int]:
        return {text: token for text, token in self._tokenizer.get_added_vocab().items() if text.strip()}

    def _encode(self, text: str) -> list[int]:
        if self._guard:
            self._guard.check(text)
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
