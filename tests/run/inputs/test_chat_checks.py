"""What `tidemill check` says of a model's chat format, and of all else that would change a prompt."""

import json

import pytest

from tests import project, tiny
from tests.chat import families
from tidemill import TidemillError
from tidemill.cli.check import check_config

ROW = {"prompt": "Hi.", "answer": "4"}
CHAT, SFT = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "4"}], ["train.algorithm=sft"]
TOOL = '[workflow]\ntools = ["tests.chat.families:tide"]\n'


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "999")

    def run(template, row=ROW, more="", overrides=()):
        model = tiny.save(tmp_path / "model", chat_template=template, max_position_embeddings=4096)
        if template in families.NAMES:
            families.tokenizer(template).save_pretrained(model)
        project.write_lines(tmp_path / "train.jsonl", [row])
        config = f'[model]\nname = {json.dumps(str(model))}\n[data]\ntrain = "train.jsonl"\n[reward]\nname = "number"\n'
        (tmp_path / "config.toml").write_text(config + more)
        check_config(tmp_path / "config.toml", overrides)
        return "".join(capsys.readouterr())

    return run


def test_check_names_the_format_and_shows_a_round_trip(check):
    said = check("gemma4_v5", more=TOOL)
    assert "Chat format: tool calls as gemma4; thinking in <|channel>thought ... <channel|>" in said
    assert '<tool_call|><|tool_response>response:tide{value:<|"|>Its result.<|"|>}' in said
    assert "extends the sampled ids" in said and "arning" not in said


@pytest.mark.parametrize(
    ("template", "row", "overrides", "words"),
    [
        (
            "deepseekv3_v5",
            {},
            ["data.chat_template_kwargs.enable_thinking=false"],
            '"enable_thinking". It has "thinking"',
        ),
        ("qwen3", {"chat_template_kwargs": {"think": False}}, [], 'no variable "think". It has "enable_thinking"'),
        ("qwen3", {"system": "Be brief."}, [], 'the column "system" is not part of the prompt'),
        ("qwen3", {"images": ["a.png"]}, [], "Prompts are text only"),
        ("qwen3", {"enable_thinking": False}, [], 'Put it into a column "chat_template_kwargs"'),
        ("qwen3", {"messages": [{"role": "user", "content": "Bye."}]}, [], 'the column "messages" is not part of'),
        ("qwen3", {"completion": "4", "messages": CHAT}, SFT, "What is learnt is the row's completion"),
        ("qwen3", {"prompt": json.dumps(CHAT)}, [], "the prompt is taken as text, but looks like a chat"),
        ("qwen3", {"completion": [CHAT[1] | {"functions": "[]"}]}, SFT, 'a message\'s field "functions"'),
        (tiny.CHAT_TEMPLATE.replace("{{ message.content }}", "{{ message.content }}!"), {}, [], 'back as "Yes.!"'),
        ("qwen3", {"tools": ["search"]}, [], "It must be a list of tools"),
        ("qwen3", {"prompt": "[INST] Hi. [/INST]"}, [], "not this model's template's output"),
        (
            "deepseekv3",
            {"prompt": "Hi<\uff5cAssistant\uff5c>"},
            [],
            "not this model's template's",
        ),
        (None, {"prompt": [{"role": "user", "content": "Hi."}]}, [], "The model has no chat template"),
        ("qwen3_8", {"tools": [{"name": "f"}]}, ["workflow.tool_parser=hermes"], 'the model writes "qwen3_xml"'),
        ("{{ tools }}" + tiny.CHAT_TEMPLATE, {"tools": [{"name": "f"}]}, [], "doesn't show how a tool is called"),
    ],
)
def test_what_would_change_the_prompt_and_does_not_is_named(check, template, row, overrides, words):
    assert words in check(template, ROW | row, overrides=overrides)


@pytest.mark.parametrize(
    ("template", "row", "more", "words"),
    [
        (families.UNKNOWN, {}, TOOL, "a format that Tidemill can't read"),
        (families.UNKNOWN, {"tools": [{"name": "f"}]}, "", "a format that Tidemill can't read"),
        (
            "gemma4",
            {"completion": [CHAT[1] | {"tool_responses": [{"name": "f", "response": 1}]}]},
            '[train]\nalgorithm = "sft"',
            '"tool_responses" within a reply',
        ),
        ("qwen3", {"chat_template_kwargs": {"enable_thinking": "false"}}, "", "line 1: .* Write false without quotes"),
        ("qwen3", {"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "", 'line 1: .* the type "image"'),
        (
            "qwen3",
            {"prompt": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"},
            TOOL,
            "line 1: .*applied already",
        ),
    ],
)
def test_what_cannot_be_served_is_refused(check, template, row, more, words):
    with pytest.raises(TidemillError, match=words):
        check(template, ROW | row, more)


def test_messages_are_not_put_before_a_prompt_that_is_templated_already(check):
    row = ROW | {"prompt": "<s>user\nHi.</s>\n<s>assistant\n"}
    with pytest.raises(TidemillError, match="line 1: this prompt has the chat template applied already"):
        check(tiny.CHAT_TEMPLATE, row, overrides=['data.messages=[{role="system", content="Be brief."}]'])


def test_messages_that_only_repeat_the_prompt_are_no_fault(check):
    assert "arning" not in check("qwen3", ROW | {"messages": CHAT})


def test_an_unknown_format_is_no_fault_without_tools(check):
    assert "tool calls that can't be read" in check(families.UNKNOWN)
