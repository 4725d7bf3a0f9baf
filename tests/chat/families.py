"""The real chat templates that trl ships, with what each family's models write, and tokenizers to go with them.

The replies are spelt as models do, which is not always as their templates would.
"""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tokenizers import AddedToken
from transformers import LlamaConfig

from tests import tiny
from tidemill.chat.codec import ChatCodec

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")  # found without its slow import
THOUGHT, ARGUMENTS = "Ask the harbour.", {"port": "007", "days": 3, "exact": False, "kinds": ["high"]}


def tide(port: str, days: int, exact: bool, kinds: list[str]) -> str:
    """The tides at a port.

    Args:
        port: Its number.
        days: How many.
        exact: Whether to the minute.
        kinds: High, low or both.
    """
    return "At 06:10." if {"port": port, "days": days, "exact": exact, "kinds": kinds} == ARGUMENTS else "Wrong call."


def _deepseek(text):
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("~", "\N{LOWER ONE EIGHTH BLOCK}")


_JSON = '{"port":"007", "days":3, "exact":false, "kinds":["high"]}'
_TEXTS = {"port": "007", "days": "3", "exact": "False", "kinds": '["high"]'}


def _each(form):
    return "".join(form.format(key, text) for key, text in _TEXTS.items())


CALLS = {
    "hermes": f'<tool_call>\n{{"name":"tide", "arguments":{_JSON}}}\n</tool_call>',
    "qwen3_xml": "<tool_call>\n<function=tide>\n"
    + _each("<parameter={}>\n{}\n</parameter>\n")
    + "</function></tool_call>",
    "json": f'{{"name":"tide", "parameters":{_JSON}}}',
    "glm": "<tool_call>tide\n" + _each("<arg_key>{}</arg_key> <arg_value>{}</arg_value>") + "</tool_call>",
    "gemma4": '<|tool_call>call:tide{port:<|"|>007<|"|>, days:3, exact:false, kinds:[<|"|>high<|"|>]}<tool_call|>',
    "mistral": f"[TOOL_CALLS]tide[ARGS]{_JSON}",
    "harmony": f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{_JSON}",
    "deepseek_v3": _deepseek(
        f"<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>tide\n```json\n{_JSON}\n```"
        "<|tool~call~end|><|tool~calls~end|>"
    ),
    "deepseek_v31": _deepseek(
        f"<|tool~calls~begin|><|tool~call~begin|>tide<|tool~sep|>{_JSON}<|tool~call~end|><|tool~calls~end|>"
    ),
    "deepseek_v4": _deepseek(
        '<|DSML| calls>\n<|DSML| invoke name="tide">'
        + _each('<|DSML| parameter name="{}" string="true">{}</|DSML| parameter>').replace('"true">3', '"false">3')
        + "</|DSML| invoke>\n</|DSML| calls>"
    ),
    "lfm2": "<|tool_call_start|>[tide(port=\"007\",days=3, exact=False, kinds=['high'])]<|tool_call_end|>",
    "olmo3": '<function_calls>tide(port="007",days=3, exact=false, kinds=["high"])</function_calls>',
    "muse": ' to=tide<|message|><atem:function_calls>\n<atem:invoke name="tide">'
    + _each('<atem:parameter name="{}">{}</atem:parameter>')
    + "</atem:invoke>\n</atem:function_calls>",
    "inkling": f'tide<|content_invoke_tool_json|>{{"name":"tide", "args":{_JSON}}}<|end_message|>',
}
"""The call of `tide` with `ARGUMENTS`, in each format."""


class Family(NamedTuple):
    title: str
    pattern: str
    """Of its templates' names."""
    format: str
    ends: tuple[str, ...]
    """The end tokens of an answer and of a call, and any others that its checkpoints name."""
    thinking: tuple[str, str] | None = None
    answer: str = "{}"
    has_tools: bool = True
    """Whether its templates have tools of their own."""


_THINK, _CHATML = ("<think>", "</think>"), ("<|im_end|>", "<|im_end|>", "<|endoftext|>")
_SENTENCE_END = (_deepseek("<|end~of~sentence|>"),) * 2
FAMILIES = [
    Family("Cohere", "cohere(?!2)", "hermes", ("<|END_OF_TURN_TOKEN|>",) * 2, has_tools=False),
    Family("Cohere 2", "cohere2", "hermes", ("<|END_OF_TURN_TOKEN|>",) * 2, None, "{}<|END_RESPONSE|>", False),
    Family("DeepSeek V3", "deepseekv3_v[34]", "deepseek_v3", _SENTENCE_END),
    Family("DeepSeek V3.1 and V3.2", "deepseekv3_v[56]", "deepseek_v31", _SENTENCE_END, _THINK),
    Family("DeepSeek R1", "deepseek_r1|deepseekv3", "deepseek_v3", _SENTENCE_END, _THINK),
    Family("DeepSeek V4.1", "deepseekv4", "deepseek_v4", _SENTENCE_END, _THINK),
    Family("Gemma 1 to 3", "gemma(?!4)", "hermes", ("<end_of_turn>", "<end_of_turn>", "<eos>"), has_tools=False),
    Family(
        "Gemma 4", "gemma4", "gemma4", ("<turn|>", "<|tool_response>", "<eos>"), ("<|channel>thought", "<channel|>")
    ),
    Family("GLM 4.5 to 5.3", "glm", "glm", ("<|user|>", "<|observation|>", "<|endoftext|>"), _THINK),
    Family(
        "gpt-oss",
        "gptoss",
        "harmony",
        ("<|return|>", "<|call|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        "<|channel|>final<|message|>{}",
    ),
    Family(
        "Inkling",
        "inkling",
        "inkling",
        ("<|content_model_end_sampling|>",) * 2,
        ("<|content_thinking|>", "<|end_message|><|message_model|>"),
        "<|content_text|>{}<|end_message|>",
    ),
    Family("Laguna", "laguna", "glm", ("</assistant>", "</assistant>", "<eos>"), _THINK),
    Family("LFM2", "lfm2(?!_2_5)", "lfm2", _CHATML),
    Family("LFM2.5", "lfm2_2_5", "lfm2", _CHATML, _THINK),
    Family("Llama 3", r"llama3(?!_\d)|llama3_1_v2", "hermes", ("<|eot_id|>",) * 2, has_tools=False),
    Family("Llama 3.1 and 3.2", "llama3", "json", ("<|eot_id|>", "<|eot_id|>", "<|eom_id|>")),
    Family("Mistral 7B", "mistral(?!_large|_medium)", "hermes", ("</s>",) * 2, has_tools=False),
    Family("Mistral Medium 3.5 and Large 4", "mistral", "mistral", ("</s>",) * 2, ("[THINK]", "[/THINK]")),
    Family(
        "Muse",
        "muse",
        "muse",
        ("<|eot|>",) * 2,
        (" to=self<|message|>", "<|eom|><|start|>assistant"),
        " to=user<|message|>{}",
    ),
    Family("Nemotron 3", "nemotron", "qwen3_xml", _CHATML, _THINK),
    Family("OLMo 3 Instruct", "olmo3_instruct", "olmo3", _CHATML),
    Family("OLMo 3 Think", "olmo3_think", "olmo3", _CHATML, _THINK),
    Family(
        "Phi-3 and Phi-4-mini", "phi3|phi4_mini", "hermes", ("<|end|>", "<|end|>", "<|endoftext|>"), has_tools=False
    ),
    Family("Phi-4", "phi4", "hermes", _CHATML, has_tools=False),
    Family("Qwen2, SmolLM2", "qwen2(?!_5)|qwen2_5_vl|smollm2", "hermes", _CHATML, has_tools=False),
    Family("Qwen2.5, Qwen3 Instruct", "qwen2_5|qwen3_instruct|qwen3_vl", "hermes", _CHATML),
    Family("Qwen3", "qwen3(_thinking|_v2|_training|$)", "hermes", _CHATML, _THINK),
    Family("Qwen3-Coder", "qwen3_coder", "qwen3_xml", _CHATML),
    Family("Qwen3.5 and 3.6", "qwen3_[56]", "qwen3_xml", _CHATML, _THINK),
    Family("Qwen3.8", "qwen3_8", "qwen3_xml", _CHATML, _THINK),
]
THINKING_ON = {"enable_thinking": True, "thinking": True}

UNKNOWN = tiny.CHAT_TEMPLATE.replace(
    "{{ message.content }}",
    "{% if message.reasoning_content %}<hm>{{ message.reasoning_content }}</hm>{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "<run {{ call.function.name }}>{{ call.function.arguments | tojson }}</run>{% endfor %}",
)
"""A template whose formats no real model has."""

_NOT_FOR_TEXT = "idefics|llava|smolvlm|diffusion"
NAMES = sorted(each.stem for each in TEMPLATES.glob("*.jinja") if not re.match(_NOT_FOR_TEXT, each.stem))
ORIGINALS = [name for name in NAMES if not name.endswith("_training")]
"""The others are trl's own patches of these."""

_SPECIAL = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^\uff5c\s]+\uff5c>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]|</?think>|</?assistant>"
)


def family_of(name):
    return next(family for family in FAMILIES if re.match(family.pattern, name))


QUICK = sorted({family_of(name): name for name in reversed(ORIGINALS)}.values())
"""The first of each family."""


def source(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


@cache
def tokenizer(name):
    """A token for each byte, and for each of the template's special tokens."""
    words, ends = tiny.tokenizer(source(name)), family_of(name).ends
    tags = sorted({*_SPECIAL.findall(source(name)), *ends})
    words.add_tokens([AddedToken(tag, special=True, normalized=False) for tag in tags])
    words.eos_token = ends[-1] if name.startswith("olmo") else ends[0]
    return words


@cache
def codec(name):
    return ChatCodec(tokenizer(name), tokenizer(name).convert_tokens_to_ids(list(family_of(name).ends)))


def save(folder, name):
    """A model's folder, without weights."""
    (words := tokenizer(name)).save_pretrained(folder)
    ends = words.convert_tokens_to_ids(list(family_of(name).ends))
    LlamaConfig(eos_token_id=ends, max_position_embeddings=16_384).save_pretrained(folder)
    return folder


def reply(name, prompt, *, calls=False, answer=None, thought=THOUGHT):
    """What a model of the family writes after this prompt, with its end token."""
    family = family_of(name)
    text = CALLS[family.format] if calls else family.answer.format(answer)
    text = family.answer.format(text) if calls and not family.has_tools else text
    if thinks(name, prompt):
        opening, closing = family.thinking
        text = f"{'' if prompt.rstrip().endswith(opening) else opening}\n{thought}{closing}{text}"
    return text + family.ends[calls]


def thinks(name, prompt):
    return bool(family_of(name).thinking and not prompt.rstrip().endswith(("</think>", "<channel|>")))
