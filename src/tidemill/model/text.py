"""Between text and token ids: a model's tokenizer, chat template and context length. Loads no weights.

Ids that a model sampled are never made again from their text: `Tokenizer.extend` builds the next turn on the ids.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tidemill.core.errors import InputError, first_line, quote
from tidemill.core.experience import Message
from tidemill.model import files
from tidemill.model.tool_text import as_plain_chat

# For models that state no limit, such as recurrent ones.
_UNSTATED_CONTEXT = 32_768
_MARKER, _HELLO = "is_this_shown", {"role": "user", "content": "Hello."}


class Tokenizer:
    def __init__(self, folder: Path, context_length: int | None = None, adapter: Path | None = None) -> None:
        """What was saved with the `adapter` takes the place of what is in its base's `folder`."""
        combined = files.config_and_tokenizer_files(folder, adapter) if adapter else None
        with files.unpacked(combined) if combined else nullcontext(folder) as place:
            try:
                config = AutoConfig.from_pretrained(place, trust_remote_code=False)
                self._tokenizer: Any = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
                has_generation_config = (place / files.GENERATION_CONFIG).is_file()
                generation = GenerationConfig.from_pretrained(place) if has_generation_config else None
            except Exception as error:  # transformers raises many kinds for a folder that it can't read
                cause = first_line(error)
                raise InputError(f"model.name: transformers can't read {adapter or folder}: {cause}") from None
            self._tokenizer.chat_template = self._tokenizer.chat_template or files.processor_template(place)
            beside = (place / name for name in files.BESIDE_TOKENIZER)
            self._other_files = {file.name: file.read_bytes() for file in beside if file.is_file()}
        if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or config.is_encoder_decoder:
            raise InputError(f"model.name: a {quote(config.model_type)} model is not a causal language model.")
        if not self._encode("a"):
            raise InputError(f"model.name: {folder} has no tokenizer. Save one there with tokenizer.save_pretrained.")

        text_config = config.get_text_config()
        stated = getattr(text_config, "max_position_embeddings", None)
        if stated and context_length and context_length > stated:
            raise InputError(f"model.context_length: {context_length} is more than this model's {stated} tokens.")
        self.context_length: int = context_length or stated or _UNSTATED_CONTEXT

        ends = [getattr(each, "eos_token_id", None) for each in (self._tokenizer, text_config, generation)]
        self.end_ids = frozenset(i for end in ends if end is not None for i in ([end] if isinstance(end, int) else end))

    def render(self, messages: Sequence[Message], tools: Sequence[Any] = (), *, closed: bool = False) -> str:
        """The text that the model continues. With no chat template, it is the messages joined by blank lines."""
        uses_tools = tools or any(each["role"] == "tool" or each.get("tool_calls") for each in messages)
        if uses_tools and not self._template_has_tools:
            messages, tools = as_plain_chat(messages, tools, has_system=self._template_has_system), ()
        if not self._tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        try:
            return self._apply(messages, tools, closed)
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the model's chat template refuses this prompt: {first_line(error)}") from None

    def encode_chat(self, rendered: str) -> list[int]:
        # A template writes its own start token.
        return self._encode(rendered, special=not self._tokenizer.chat_template)

    def encode_text(self, text: str) -> list[int]:
        return self._encode(text, special=True)

    def extend(self, tokens: Sequence[int], prompt: str, completion: str, rendered: str) -> list[int] | None:
        """Ids for `rendered` that start with `tokens`, those of an earlier prompt and its completion.

        None where the template has rewritten what came before, so that the earlier ids no longer apply.
        """
        if not rendered.startswith(prompt):
            return None
        if not (rest := rendered[len(prompt) :]).startswith(completion):
            rest, completion = rest.lstrip(), completion.strip()  # many templates trim a message, or pad it
        if not rest.startswith(completion):
            return None
        rest = rest[len(completion) :]
        if tokens[-1] in self.end_ids:
            # The model closed its own turn, so the template's closing token would be a second one.
            closers = (self.decode([end], special=True) for end in self.end_ids)
            rest = next((rest.removeprefix(closer) for closer in closers if closer and rest.startswith(closer)), rest)
        return [*tokens, *self._encode(rest)]

    def encode_reply(self, messages: Sequence[Message], reply: Message, tools: Sequence[Any] = ()) -> list[int]:
        """The ids that the model would have to sample to give this reply, up to and with its end token."""
        text, prompt = reply["content"], self.render(messages, tools)
        whole = self.render([*messages, reply], tools, closed=True)
        if self._tokenizer.chat_template and whole.startswith(prompt):
            text = whole[len(prompt) :]
        tokens = self._encode(text)
        if ends := [index for index, token in enumerate(tokens) if token in self.end_ids]:
            return tokens[: ends[-1] + 1]
        own_end = self._tokenizer.eos_token_id
        return tokens + (sorted(self.end_ids)[:1] if own_end is None else [own_end])

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def completion_text(self, tokens: Sequence[int], stop: Sequence[str] = ()) -> str:
        """A completion as a reward sees it: without its end token, and cut before the first stop string."""
        text = self.decode(tokens[:-1] if tokens and tokens[-1] in self.end_ids else tokens)
        return text[: min((at for string in stop if (at := text.find(string)) >= 0), default=len(text))]

    def save(self, folder: Path) -> None:
        """Write the tokenizer, with the generation config and the processor's files that came with it."""
        self._tokenizer.save_pretrained(folder)
        for name, data in self._other_files.items():
            (folder / name).write_bytes(data)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    @cached_property
    def _template_has_tools(self) -> bool:
        function = {"name": _MARKER, "description": "", "parameters": {"type": "object", "properties": {}}}
        # Calls go back in as the text that was sampled, which some templates refuse.
        result = {"role": "tool", "content": "4", "name": "any", "tool_call_id": "c00000000"}
        chat = [_HELLO, *[{"role": "assistant", "content": "A call."}, result] * 2]
        return self._renders_marker(chat, [{"type": "function", "function": function}])

    @cached_property
    def _template_has_system(self) -> bool:
        return self._renders_marker([{"role": "system", "content": _MARKER}, _HELLO], [])

    def _renders_marker(self, chat: list[Message], tools: list[Any]) -> bool:
        """Whether the template accepts this probe, and its output has the marker."""
        try:
            return _MARKER in self._apply(chat, tools, closed=False)
        except Exception:
            return False

    def _apply(self, messages: Sequence[Message], tools: Sequence[Any], closed: bool) -> str:
        return self._tokenizer.apply_chat_template(
            list(messages), tools=list(tools) or None, tokenize=False, add_generation_prompt=not closed
        )

    def _encode(self, text: str, *, special: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=special, verbose=False)
