import copy
import json
from enum import Enum
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import GenerationConfig, PreTrainedTokenizerFast

from tests import tiny
from tests.chat import families
from tests.chat.families import CALLS, UNKNOWN, tide
from tidemill.chat.codec import ChatCodec
from tidemill.chat.messages import SAMPLED, ToolCall, assistant_message, calls_of
from tidemill.chat.options import ChatOptions
from tidemill.chat.turns import EarlierTurn
from tidemill.core.errors import InputError
from tidemill.model.text import Tokenizer
from tidemill.workflows.tools.toolbox import Toolbox

PLAIN, WITH_TOOLS = ChatOptions(), ChatOptions(tools=Toolbox([tide]).schemas)
ASKED, AGAIN = {"role": "user", "content": "Hi"}, {"role": "user", "content": "Again"}
RESULT = {"role": "tool", "content": "Done."}
codec = families.codec


def said(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def own(template=tiny.CHAT_TEMPLATE):
    return ChatCodec(tiny.tokenizer(template), [tiny.END])


def go_on(chat, sampled, following=AGAIN, options=PLAIN, before=(ASKED,)):
    """The ids up to the end of a sampled reply, and the next prompt."""
    prompt = chat.prompt(before, options)
    text = chat.response(sampled, options, prompt.opening).text
    earlier = EarlierTurn(len(before), prompt.tokens + sampled, prompt.text, prompt.rendered, prompt.opening, text)
    messages = [*before, said(text, **{SAMPLED: prompt.opening + text}), following]
    return earlier.tokens, chat.prompt(messages, options, earlier)


@pytest.mark.parametrize("end", [[tiny.END], []], ids=["finished", "cut off"])
def test_the_next_turn_keeps_the_sampled_ids(end):
    tokens, prompt = go_on(own(), [*tiny.tokenizer().convert_tokens_to_ids(["he", "llo"]), *end])
    assert prompt.tokens[: len(tokens)] == tokens
    assert tiny.tokenizer().decode(prompt.tokens) == prompt.text == prompt.rendered


def test_a_reply_that_ends_in_another_token_than_the_template_s_gets_the_template_s():
    words = families.tokenizer("glm4_7")
    tokens, prompt = go_on(codec("glm4_7"), words.encode(f"So.</think>{CALLS['glm']}<|user|>"), RESULT, WITH_TOOLS)
    assert prompt.tokens[: len(tokens)] == [*tokens[:-1], words.convert_tokens_to_ids("<|observation|>")]


def test_any_end_token_stands_for_the_one_that_only_ends_a_turn():
    words = families.tokenizer("qwen2_5")
    tokens, prompt = go_on(codec("qwen2_5"), words.encode("So.<|endoftext|>"))
    assert words.decode(prompt.tokens[len(tokens) - 1 :]).startswith("<|endoftext|>\n<|im_start|>user\nAgain")


@pytest.mark.parametrize("key", ["arguments", "args", "parameters", "input"])
def test_a_logged_call_s_arguments_are_found_under_each_library_s_name(key):
    chat = [ASKED, said("", tool_calls=[{"name": "tide", key: {"port": "007"}}]), RESULT]
    assert '"arguments": {"port": "007"}' in codec("qwen3").prompt(chat, PLAIN).text


def test_a_result_s_objects_are_not_taken_for_parts_of_a_message():
    result = [{"type": "tweet", "id": 7, "text": "hi"}, {"type": "file", "name": "a.py"}]
    assert json.dumps(result) in codec("qwen3").prompt([ASKED, RESULT | {"content": result}], PLAIN).text


def test_results_without_ids_keep_their_tools_in_any_order():
    calls = [{"name": name, "arguments": {}} for name in "ab"]
    chat = [ASKED, said("", tool_calls=calls), *(RESULT | {"name": name, "content": name.upper()} for name in "ba")]
    assert 'response:b{value:<|"|>B' in codec("gemma4_v5").prompt(chat, PLAIN).text


def test_text_after_a_reply_gets_no_space_from_a_tokenizer_that_starts_each_text_with_one():
    pieces = ["<unk>", "<s>", "</s>", "\N{LOWER ONE EIGHTH BLOCK}", "\n", *map(chr, range(33, 127))]
    backend = Backend(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    words = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    words.chat_template = tiny.CHAT_TEMPLATE
    chat = ChatCodec(words, [2])

    _, reply = chat.demonstration([ASKED], said("Yes"), PLAIN)
    assert words.convert_ids_to_tokens(reply) == ["Y", "e", "s", "</s>"]
    _, prompt = go_on(chat, reply)
    assert prompt.tokens == words.encode(prompt.text)


def test_a_response_keeps_its_special_tokens_and_loses_its_end_token_or_stop_string():
    encode = tiny.tokenizer().encode
    assert own().response(encode("a <s><unk>, b</s>"), PLAIN).text == "a , b"
    assert codec("qwen3").response(families.tokenizer("qwen3").encode("<think>a<|im_end|>"), PLAIN).text == "<think>a"
    assert own().response(encode("a;b.c"), PLAIN, stop=[".", ";"]).text == "a"


@pytest.mark.parametrize(("stop", "is_run"), [("</tool_call>", True), ("</function>", True), ("high", False)])
def test_a_stop_string_may_close_a_call_but_not_cut_it(stop, is_run):
    tokens = families.tokenizer("qwen3_coder").encode(CALLS["qwen3_xml"])
    response = codec("qwen3_coder").response(tokens, WITH_TOOLS, stop=[stop])
    assert (bool(calls_of(response.message)), response.call_error is None) == (is_run, is_run)


@pytest.mark.parametrize(("name", "variable"), [("qwen3", "enable_thinking"), ("deepseekv3_v5", "thinking")])
def test_thinking_is_switched_by_the_template_s_variable(name, variable):
    for is_on in (True, False):
        options = ChatOptions(chat_template_kwargs={variable: is_on})
        prompt = codec(name).prompt([ASKED], options)
        assert prompt.text.rstrip().endswith("</think>") != is_on
        assert not codec(name).renderer(options).unread_variables()
    assert codec(name).renderer(ChatOptions(chat_template_kwargs={"think": 0})).unread_variables() == ["think"]


def test_a_reply_that_is_cut_off_in_thinking_that_the_prompt_opened_has_no_answer():
    prompt = codec("qwen3_8").prompt([ASKED], PLAIN)
    assert codec("qwen3_8").read("It is 4", PLAIN, prompt.opening).message == assistant_message("", "It is 4")


@pytest.mark.parametrize(
    "name",
    [pytest.param(each, marks=() if each in families.QUICK else pytest.mark.slow) for each in families.ORIGINALS],
)
def test_a_prompt_that_is_templated_already_is_left_as_it_is(name):
    expected = codec(name).prompt([ASKED], PLAIN)
    for start in ("", "So, "):
        prompt = codec(name).prompt([{"role": "user", "content": expected.text + start}], PLAIN)
        assert prompt.text == expected.text + start
        assert prompt.opening == (expected.opening and expected.opening + start)
    quoting = {"role": "user", "content": f"Judge this: {expected.text}"}
    assert codec(name).prompt([quoting], PLAIN).text != quoting["content"]
    with pytest.raises(InputError, match="applied already"):
        codec(name).prompt([{"role": "user", "content": expected.text}], WITH_TOOLS)


@pytest.mark.parametrize("text", ["Hi", "<s>Hi"])
@pytest.mark.parametrize("template", [None, tiny.CHAT_TEMPLATE])
def test_raw_text_has_one_start_token_and_no_end_token(text, template):
    words = tiny.tokenizer(template)
    words.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    options = ChatOptions(apply_chat_template=template is None)
    assert words.decode(ChatCodec(words, [2]).prompt([{"role": "user", "content": text}], options).tokens) == "<s>Hi"


@pytest.mark.parametrize(
    ("prompt", "content"),
    [
        ("Q: 2+2?\nA: <think>", ""),
        ("Q: 2+2?\nA: <think> So,", ""),
        ("Q: 2+2?\n<think>\nFirst.\nThen", ""),
        ("Think in <think> tags, if you must. Q: 2+2?\nA:", " 4"),
        ("Q: 2+2? You may start with <think>", " 4"),
        ("The form:\n<think> thoughts\nQ: 2+2?\nA:", " 4"),
    ],
)
def test_raw_text_may_open_the_thinking(prompt, content):
    chat = own(None)
    assert chat.read(" 4", PLAIN, chat.prompt([{"role": "user", "content": prompt}], PLAIN).opening).message == (
        assistant_message(content, "" if content else "4")
    )


@pytest.mark.parametrize("name", families.ORIGINALS)
def test_a_final_assistant_message_is_continued_as_transformers_would(name):
    chat = [ASKED, said("Working: ")]
    expected = families.tokenizer(name).apply_chat_template(chat, tokenize=False, continue_final_message=True)
    prompt = codec(name).prompt(chat, PLAIN)
    assert prompt.text == expected
    assert codec(name).read("9", PLAIN, prompt.opening).message == assistant_message("9")


@pytest.mark.parametrize("start", [said("<think>\nWell"), said("", reasoning_content="Well")])
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_nothink", "qwen3_8", "deepseek_r1_distill"])
def test_a_final_assistant_message_may_start_the_thinking(name, start):
    prompt = codec(name).prompt([ASKED, start], PLAIN)
    assert prompt.text.endswith("<think>\nWell") and prompt.text.partition("Hi")[2].count("think>") == 1
    assert codec(name).read(" then</think>9", PLAIN, prompt.opening).message == assistant_message("9", "then")


@pytest.mark.parametrize("name", ["qwen3_8", "gptoss", "mistral_medium_3_5", "deepseekv4_1_flash"])
def test_thinking_within_a_logged_message_s_content_goes_where_the_template_has_it(name):
    forms = [
        said("<think>Hm.</think>4"),
        said("4", reasoning="Hm."),
        said([{"type": "text", "text": "4"}], thinking="Hm."),
    ]
    taught = {tuple(codec(name).demonstration([ASKED], each, PLAIN)[1]) for each in forms}
    assert len(taught) == 1 and len({codec(name).prompt([ASKED, each, AGAIN], PLAIN).text for each in forms}) == 1


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "nemotron_3_nano", "glm4_7", "olmo3_think", "qwen3_8"])
def test_an_answer_without_thinking_is_taught_after_the_prompt_that_opens_it(name):
    prompt, tokens = codec(name).demonstration([ASKED], said("4"), PLAIN)
    assert prompt == codec(name).prompt([ASKED], PLAIN)
    assert codec(name).response(tokens, PLAIN, prompt.opening).message == assistant_message("4")


SEARCH = "<search>q</search>\n<think>b</think><answer>4</answer>"


@pytest.mark.parametrize("name", families.QUICK)
@pytest.mark.parametrize("text", [f"<think>a</think>{SEARCH}", "Open with <think> only.", "End with </think> then."])
def test_a_completion_is_taught_as_it_is_written_after_its_first_thinking(name, text):
    prompt, tokens = codec(name).demonstration([ASKED], said(text), PLAIN)
    taught, template = families.tokenizer(name).decode(tokens), codec(name).renderer(PLAIN).template
    before, found, _ = taught.partition(text.removeprefix("<think>a</think>"))
    assert found and codec(name).read(before, PLAIN, prompt.opening).message["reasoning_content"] == "a" * (
        SEARCH in text
    )
    assert taught.startswith(text) or template.takes_reasoning or prompt.opening or SEARCH not in text


@pytest.mark.parametrize("name", families.QUICK)
def test_a_call_whose_argument_has_a_tag_of_thinking_is_taught_whole(name):
    thought = "Hm." * bool(families.family_of(name).thinking)
    message = assistant_message("", thought, [ToolCall("tide", {"port": "a</think>b"})])
    prompt, tokens = codec(name).demonstration([ASKED], message, WITH_TOOLS)
    assert codec(name).response(tokens, WITH_TOOLS, prompt.opening).message == message


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("gptoss", "<|channel|>commentary<|message|>5?<|end|><|start|>assistant<|channel|>final<|message|>4", "4"),
        ("gptoss", "<|channel|>analysis to=python code<|message|>print(4)", ""),
        ("gptoss", "<|channel|>commentary<|message|>5?<|end|><|channel|>final <|constrain|>json<|message|>4", "4"),
        ("muse_glimmer", CALLS["muse"], ""),
    ],
)
def test_the_content_of_a_model_with_channels_is_its_final_one(name, text, content):
    assert codec(name).read(text, PLAIN).message["content"] == content


@pytest.mark.parametrize(("cut", "following"), [(0, AGAIN), (9, RESULT), (9, AGAIN)])
def test_a_call_in_a_channel_is_never_shown_as_an_answer(cut, following):
    words, call = families.tokenizer("gptoss"), CALLS["harmony"]
    tokens, prompt = go_on(codec("gptoss"), words.encode(f"{call[: len(call) - cut]}<|call|>"), following, WITH_TOOLS)
    assert prompt.tokens[: len(tokens)] == tokens and "<|channel|>final" not in prompt.rendered
    assert following is AGAIN or words.decode(prompt.tokens[len(tokens) :]).startswith("<|start|>functions.tide")


def test_a_call_in_a_channel_stays_one_when_no_tools_are_offered_any_more():
    _, prompt = go_on(codec("gptoss"), families.tokenizer("gptoss").encode(f"{CALLS['harmony']}<|call|>"))
    assert "to=functions.tide" in prompt.rendered and "<|channel|>final" not in prompt.rendered


@pytest.mark.parametrize("name", ["glm4_7", "gemma4_v5", "qwen3", "mistral_medium_3_5"])
def test_a_call_that_is_given_as_text_is_taught_as_it_is_and_ends_as_a_call(name):
    family = families.family_of(name)
    _, tokens = codec(name).demonstration([ASKED], said(text := f"So.{CALLS[family.format]}"), WITH_TOOLS)
    assert families.tokenizer(name).decode(tokens).endswith(text + family.ends[1])


def test_a_logged_call_is_shown_as_it_is_taught_where_the_template_has_no_tools():
    message = assistant_message("", "So.", [ToolCall("tide", {})])
    prompt, tokens = own().demonstration([ASKED], message, WITH_TOOLS)
    assert (
        own()
        .prompt([ASKED, message, RESULT], WITH_TOOLS)
        .text.startswith(prompt.text + tiny.tokenizer().decode(tokens))
    )


def test_a_message_s_own_reasoning_is_not_replaced_for_a_tag_in_its_content():
    _, tokens = codec("qwen3").demonstration([ASKED], said("a</think>b", reasoning_content="So."), PLAIN)
    assert families.tokenizer("qwen3").decode(tokens) == "<think>\nSo.\n</think>\n\na</think>b<|im_end|>"


@pytest.mark.parametrize("result", [{"tide": "06:10"}, '{"tide": "06:10"}', 6])
@pytest.mark.parametrize("name", ["gptoss", "llama3_1"])
def test_a_result_is_written_as_the_template_writes_it_as_an_object_or_as_text(name, result):
    chat = [ASKED, said("", tool_calls=[{"function": {"name": "tide", "arguments": {}}}]), RESULT | {"content": result}]
    expected = families.tokenizer(name).apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert codec(name).prompt(chat, PLAIN).text == expected


@pytest.mark.parametrize(
    ("thinking", "answer"),
    [
        ("<hm>{}</hm>", "<say>{}</say>"),
        ("<hm>{}<stop>me", "<say>{}<stop>"),
    ],
    ids=["tags", "channels"],
)
def test_an_unknown_format_s_markup_is_no_part_of_the_answer(thinking, answer):
    reply = (
        f"{{% if message.reasoning_content %}}{thinking.format('{{ message.reasoning_content }}')}{{% endif %}}"
        f"{answer.format('{{ message.content }}')}"
    )
    written = f"{{% if message.role == 'assistant' %}}{reply}{{% else %}}{{{{ message.content }}}}{{% endif %}}"
    chat = own(tiny.CHAT_TEMPLATE.replace("{{ message.content }}", written))
    for reasoning in ("", "So."):
        _, tokens = chat.demonstration([ASKED], assistant_message("4", reasoning), PLAIN)
        assert chat.response(tokens, PLAIN).message == assistant_message("4", reasoning)


@pytest.mark.parametrize("name", families.ORIGINALS)
def test_no_real_template_s_answer_is_misread(name):
    assert codec(name).misread(PLAIN) is None


def test_a_message_that_the_template_would_leave_out_is_refused():
    with pytest.raises(InputError, match='leaves out message 1, of the role "human"'):
        codec("qwen3").prompt([{"role": "human", "content": "Hi"}], PLAIN)
    with pytest.raises(InputError, match='leaves out message 2, of the role "system"'):
        codec("gptoss").prompt([{"role": "system", "content": each} for each in ("One.", "Two.")] + [ASKED], PLAIN)
    assert "Be brief" in codec("qwen3").prompt([{"role": "developer", "content": "Be brief"}, ASKED], PLAIN).text


def test_a_template_that_reads_only_parts_gets_them():
    assert "User: Hi<end_of_utterance>" in own(families.source("idefics3")).prompt([ASKED], PLAIN).text


@pytest.mark.parametrize("name", ["gptoss", "llama3_1"])
def test_parallel_calls_are_refused_where_the_template_takes_one(name):
    message = assistant_message("", calls=[ToolCall("tide", {})] * 2)
    with pytest.raises(InputError, match="one tool call in a message"):
        codec(name).prompt([ASKED, message, RESULT, RESULT], WITH_TOOLS)


def test_an_unknown_format_is_refused_unless_the_tokenizer_describes_it():
    with pytest.raises(InputError, match=r"can't read: .*<run look_up>"):
        own(UNKNOWN).renderer(WITH_TOOLS).require_format()

    words = tiny.tokenizer(UNKNOWN)
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": r"<run (?P<name>\w+)>", "close": "</run>", "content": "json", "repeats": True}
    words.response_template = {"start_anchor": "<s>assistant\n", "fields": {"tool_calls": field | {"transform": call}}}
    chat, sampled = ChatCodec(words, [tiny.END]), words.encode('<hm>So.</hm><run tide>{"days":"3"}</run></s>')
    chat.renderer(WITH_TOOLS).require_format()
    assert chat.response(sampled, WITH_TOOLS).message == assistant_message("", "So.", [ToolCall("tide", {"days": 3})])
    tokens, prompt = go_on(chat, sampled, RESULT, WITH_TOOLS)
    assert prompt.tokens[: len(tokens)] == tokens


def test_a_base_model_stops_where_its_template_ends_a_turn_and_is_saved_so(tmp_path):
    families.save(tmp_path, "qwen2_5_base")
    words = copy.deepcopy(families.tokenizer("qwen2_5_base"))
    words.eos_token = "<|endoftext|>"
    words.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": words.eos_token_id}))
    tokenizer, ends = Tokenizer(tmp_path), words.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])
    tokenizer.save(tmp_path / "saved")
    assert sorted(tokenizer.end_ids) == ends == GenerationConfig.from_pretrained(tmp_path / "saved").eos_token_id


@pytest.mark.parametrize("name", families.ORIGINALS)
def test_no_end_token_is_added_to_those_of_a_real_checkpoint_and_a_lost_one_is_found(name):
    words, ends = families.tokenizer(name), families.family_of(name).ends
    assert codec(name).end_ids == {*words.convert_tokens_to_ids(list(ends))}
    lost = "<|END_RESPONSE|>" if name == "cohere2" else ends[0]  # which comes just before its end token
    assert words.convert_tokens_to_ids(lost) in ChatCodec(words, [tiny.END]).end_ids


class Level(Enum):
    LOW, HIGH = "ebb", "flood"


class Place(BaseModel):
    latitude: float


def survey(
    level: Level,
    place: Place,
    depth: int | None = None,
    notes: dict[str, int] | None = None,
    other=None,
    unit: Literal["m", "ft"] | None = None,
    digits: Literal[1, 2] = 1,
):
    return ""


@pytest.mark.parametrize("name", families.ORIGINALS)
def test_every_template_shows_the_choices_and_fields_of_any_tool(name):
    bare = {"type": "function", "function": {"name": "sound"}}
    text = codec(name).prompt([ASKED], ChatOptions.pop_from({"tools": [*Toolbox([survey]).schemas, bare]})).text
    assert [word for word in ("flood", "latitude", "depth", "sound") if word not in text] == []


@pytest.mark.parametrize("name", families.QUICK)
@settings(max_examples=15)
@given(st.data())
def test_whatever_a_model_writes_the_next_prompt_has_what_follows(name, data):
    family, words = families.family_of(name), families.tokenizer(name)
    call = CALLS[family.format]
    pieces = [
        call,
        call[:25],
        call[25:],
        *(family.thinking or ()),
        family.answer.format("x"),
        "</think>",
        " ",
        "\n",
        "y",
    ]
    text = "".join(data.draw(st.lists(st.sampled_from(pieces), max_size=4)))
    sampled = words.encode(text + data.draw(st.sampled_from([*family.ends, "z"])))
    opening = codec(name).prompt([ASKED], WITH_TOOLS).opening
    response = codec(name).response(sampled, WITH_TOOLS, opening, is_cut=sampled[-1] not in codec(name).end_ids)
    following = RESULT if response.call_error or calls_of(response.message) else AGAIN
    _, prompt = go_on(codec(name), sampled, following, WITH_TOOLS)
    assert words.decode(prompt.tokens).count(following["content"]) == 1
