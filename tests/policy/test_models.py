"""Real chat templates with thinking and tools, and today's architectures, on tiny weights."""

import pytest
import torch

from tests import architectures, tiny
from tests.chat import families
from tests.chat.families import ARGUMENTS, THINKING_ON, THOUGHT, tide
from tests.policy import plain
from tests.policy.plain import user
from tests.workflows.local import extend_one_another
from tidemill.chat.messages import ToolCall, assistant_message, calls_of

CALL = assistant_message("", THOUGHT, [ToolCall("tide", ARGUMENTS)], position=1)
ANSWER = assistant_message("Early.", "It says so.")


def save(folder, template, kind="llama", **overrides):
    (words := families.tokenizer(template)).save_pretrained(folder)
    ends = words.convert_tokens_to_ids(list(families.family_of(template).ends))
    options = {"eos_token_id": ends, "max_position_embeddings": 4096} | overrides
    tiny.module(kind, len(words), **options).save_pretrained(folder)
    return folder


def result(reply):
    return {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "name": "tide", "content": "At 06:10."}


def episode(ours, **options):
    first = ours.demonstration([user("High tide?")], CALL, **options)
    return [first, ours.demonstration([user("High tide?"), CALL, result(CALL)], ANSWER, **options)]


@pytest.mark.filterwarnings("ignore:chat_template_kwargs")
@pytest.mark.parametrize(
    "template", ["qwen3", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gptoss", "glm4moe", "gemma4"))]
)
def test_demonstrations_have_the_thinking_and_the_calls_in_the_model_s_format(tmp_path, template):
    ours = plain.policy(save(tmp_path, template))
    first, second = turns = episode(ours, tools=[tide], chat_template_kwargs=THINKING_ON)

    assert calls_of(first.message) == calls_of(CALL) and first.message["reasoning_content"] == THOUGHT
    assert second.message["content"] == "Early." and extend_one_another(turns)
    assert "The tides at a port." in first.prompt_text and "At 06:10." in second.prompt_text
    assert families.tokenizer(template).decode(first.tokens[-1:]) == families.family_of(template).ends[1]
    assert ours.forward_backward([turns], loss="sft")["computed_tokens"] == len(second.tokens) - 1


@pytest.mark.slow
def test_a_row_has_its_own_tools_and_variables(tmp_path):
    ours, chat = plain.policy(save(tmp_path, "qwen3")), [user("High tide?")]
    own = [{"type": "function", "function": {"name": "wind"}}]
    rows = [chat, {"prompt": chat, "tools": own}, {"prompt": chat, "chat_template_kwargs": {"enable_thinking": True}}]
    common = [{"type": "function", "function": {"name": "rain"}}]
    found = ours.sample(rows, tools=common, chat_template_kwargs={"enable_thinking": False}, max_new_tokens=1)

    for each, tools, thinks in zip(found, (common, own, common), (False, False, True), strict=True):
        options = {"tools": tools, "enable_thinking": thinks, "add_generation_prompt": True, "return_dict": False}
        expected = families.tokenizer("qwen3").apply_chat_template(chat, **options)
        assert each.tokens[: each.prompt_length].tolist() == expected


@pytest.mark.slow
def test_a_model_that_was_taught_an_episode_plays_it(tmp_path):
    ours = plain.policy(save(tmp_path, "qwen3", hidden_size=64, initializer_range=0.02))
    options = {"tools": [{"type": "function", "function": {"name": "tide"}}]}
    shown = episode(ours, **options)
    for _ in range(150):
        ours.forward_backward([shown], loss="sft")
        ours.optim_step(5e-3)

    options |= {"temperature": 0, "max_new_tokens": 200}
    (first,) = ours.sample("High tide?", **options)
    assert calls_of(first.message) == calls_of(CALL) and first.message["reasoning_content"] == THOUGHT
    (second,) = ours.sample([user("High tide?"), first.message, result(first.message)], **options)
    assert second.message == ANSWER and second.finish_reason == "end" and extend_one_another([first, second])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This model takes the plain path", "ignore:The .* not in use")
@pytest.mark.parametrize(("name", "rank"), [("qwen3_next", 0), ("qwen3_5", 4), ("qwen3_moe", 4), ("deepseek_v32", 0)])
def test_an_architecture_samples_learns_and_is_saved_as_in_transformers(tmp_path, name, rank):
    base = architectures.save(tmp_path / "base", name)
    tiny.tokenizer().save_pretrained(base)
    ours, start = plain.policy(base, lora={"rank": rank}), plain.module(base)
    plain.train(ours, rate=1e-3)
    trained, batch = plain.module(ours.save(tmp_path / "saved")), ours.sample(["hello", "hello there"], n=2)

    plain.assert_logprobs([each.logprobs for each in batch], trained, batch, atol=1e-3)
    plain.assert_logprobs(reference := ours.logprobs(batch, reference=True), start, batch, atol=1e-3)
    assert not torch.allclose(batch[0].logprobs, reference[0], atol=1e-2)
    for key, weight in trained.named_parameters():
        weight.requires_grad_(not rank or "lora_" in key)
    metrics = ours.forward_backward(batch, loss=lambda _, found: plain.dpo(found, reference))
    expected = plain.dpo([plain.logprobs(trained, each) for each in batch], reference)
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-3)
    found, wanted = plain.gradient(ours), plain.gradient_of(trained, expected)
    plain.assert_equal_gradients({key.replace(".language_model", ""): x for key, x in found.items()}, wanted, 1e-3)
