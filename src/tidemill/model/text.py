"""A model's tokenizer, with its chat format, its end tokens and its context length. Loads no weights."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import AutoTokenizer, GenerationConfig

from tidemill.chat.codec import ChatCodec
from tidemill.core.errors import InputError, first_line
from tidemill.model import files
from tidemill.model.loading.architecture import class_name, read_config

if TYPE_CHECKING:
    from tidemill.chat.constraints.compiler import Compiler

# For models that state no limit, such as recurrent ones.
_UNSTATED_CONTEXT = 32_768


class Tokenizer:
    def __init__(self, folder: Path, context_length: int | None = None, adapter: Path | None = None) -> None:
        """What was saved with the `adapter` takes the place of what is in its base's `folder`."""
        combined = files.config_and_tokenizer_files(folder, adapter) if adapter else None
        with files.unpacked(combined) if combined else nullcontext(folder) as place:
            try:
                config = read_config(place)
                # Where mistral-common is installed, as it is with vLLM, its tokenizer would come, with no template.
                self._tokenizer: Any = AutoTokenizer.from_pretrained(
                    place, trust_remote_code=False, mistral_format=False
                )
                has_generation_config = (place / files.GENERATION_CONFIG).is_file()
                generation = GenerationConfig.from_pretrained(place) if has_generation_config else None
            except Exception as error:  # transformers raises many kinds for a folder that it can't read
                cause = first_line(error)
                raise InputError(f"model.name: transformers can't read {adapter or folder}: {cause}") from None
            self._tokenizer.chat_template = self._tokenizer.chat_template or files.processor_template(place)
            beside = (place / name for name in files.BESIDE_TOKENIZER)
            self._other_files = {file.name: file.read_bytes() for file in beside if file.is_file()}
        class_name(config)  # which refuses what is no causal language model
        if not self._tokenizer.encode("a", add_special_tokens=False):
            raise InputError(f"model.name: {folder} has no tokenizer. Save one there with tokenizer.save_pretrained.")

        text_config = config.get_text_config()
        stated = getattr(text_config, "max_position_embeddings", None)
        if stated and context_length and context_length > stated:
            raise InputError(f"model.context_length: {context_length} is more than this model's {stated} tokens.")
        self.context_length: int = context_length or stated or _UNSTATED_CONTEXT

        ends = [getattr(each, "eos_token_id", None) for each in (self._tokenizer, text_config, generation)]
        self._stated_ends = [i for end in ends if end is not None for i in ([end] if isinstance(end, int) else end)]
        self.chat = ChatCodec(self._tokenizer, self._stated_ends, self.context_length)
        self.end_ids = self.chat.end_ids

    def encode_text(self, text: str) -> list[int]:
        return self.chat.text_prompt(text).tokens

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def save(self, folder: Path) -> None:
        """Write the tokenizer, with the generation config and the processor's files that came with it."""
        self._tokenizer.save_pretrained(folder)
        for name, data in self._other_files.items():
            (folder / name).write_bytes(data)
        if found := sorted(self.end_ids.difference(self._stated_ends)):  # it is trained to stop at these
            ends = {"eos_token_id": [*dict.fromkeys(self._stated_ends), *found]}
            file = folder / files.GENERATION_CONFIG
            file.write_text(json.dumps(files.read_json(file) | ends | {"_from_model_config": False}, indent=2))

    @cached_property
    def constraints(self) -> "Compiler | None":
        """None without the extra that it needs."""
        if not find_spec("llguidance"):
            return None
        from tidemill.chat.constraints.compiler import Compiler

        return Compiler(self.chat, self._tokenizer)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()
