import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests import tiny
from tests.policy import plain
from tests.policy.plain import user
from tests.workflows.local import extend_one_another
from tidemill.policy import replies


def ids(experiences):
    return [each.tokens.tolist() for each in experiences]


def test_completions_come_prompt_after_prompt_with_the_model_s_log_probabilities(unchanged, start):
    prompts = ["text", [user("chat")], {"prompt": "row", "answer": "4"}]
    experiences = unchanged.sample(prompts, n=2, temperature=0.6, top_p=0.9, max_new_tokens=4)

    expected = [f"<s>user\n{text}</s>\n<s>assistant\n" for text in ("text", "chat", "row") for _ in range(2)]
    assert [tiny.tokenizer().decode(each.tokens[: each.prompt_length]) for each in experiences] == expected
    assert {(each.temperature, len(each.logprobs)) for each in experiences} == {(0.6, 4)}
    plain.assert_logprobs([each.logprobs for each in experiences], start, experiences)
    plain.assert_logprobs(unchanged.logprobs(experiences), start, experiences)


def test_text_can_go_without_the_template(unchanged):
    (experience,) = unchanged.sample("hello", apply_chat_template=False)
    assert experience.tokens[: experience.prompt_length].tolist() == tiny.tokenizer().encode("hello")


def test_a_common_prefix_is_computed_once_in_sampling_and_in_training(model_folder):
    ours, common = plain.policy(model_folder), "<s>user\n" + "x" * 60
    experiences = ours.sample(["x" * 60 + end for end in "ab"], n=4, max_new_tokens=1)
    shared = len(tiny.tokenizer().encode(common))
    once = shared + 2 * (experiences[0].prompt_length - shared)

    assert ours._model._device.engine.computed_tokens == once
    assert ours.forward_backward(experiences, loss="sft")["computed_tokens"] == once


def test_each_call_draws_anew_unless_it_has_a_seed(unchanged):
    first, second, seeded, again, other = (ids(unchanged.sample("a", n=2, seed=s)) for s in (None, None, 5, 5, 6))
    assert first != second and seeded == again != other and seeded[0] != seeded[1]


@pytest.mark.slow
def test_threads_get_what_one_caller_would(unchanged):
    def sample(seed):
        return ids(unchanged.sample(f"task {seed}", n=2, seed=seed))

    with ThreadPoolExecutor(4) as threads:
        assert [*threads.map(sample, range(8))] == [*map(sample, range(8))]


@pytest.mark.parametrize("as_text", [False, True])
def test_later_turns_build_on_the_sampled_ids(unchanged, as_text):
    chats, episodes, words = [[user("hello")] for _ in range(4)], [[] for _ in range(4)], tiny.tokenizer()
    for turn in range(3):
        for chat, turns, each in zip(chats, episodes, unchanged.sample(chats, seed=turn), strict=True):
            turns.append(each)
            chat += [{"role": "assistant", "content": each.response_text} if as_text else each.message, user("more")]

    assert all(map(extend_one_another, episodes))
    last = [turns[-1].tokens[: turns[-1].prompt_length].tolist() for turns in episodes]
    assert any(words.encode(words.decode(tokens)) != tokens for tokens in last)


def test_replies_with_the_same_text_keep_their_own_ids(unchanged):
    by_text = {}
    for each in unchanged.sample("twins", n=16, seed=0, max_new_tokens=1):
        by_text.setdefault(each.response_text, {})[int(each.tokens[-1])] = each
    twins = [*max(by_text.values(), key=len).values()]  # bytes that are no character all read the same
    later = unchanged.sample([[user("twins"), each.message, user("more")] for each in twins])
    assert len(twins) > 1 and all(map(extend_one_another, zip(twins, later, strict=True)))


@pytest.mark.slow
def test_a_reply_is_known_while_it_is_recent_or_held_and_is_then_freed(model_folder, monkeypatch):
    monkeypatch.setattr(replies, "_LATEST", 2)
    ours = plain.policy(model_folder)
    held, dropped, recent = (ours.sample(prompt, seed=1)[0] for prompt in "abc")
    dropped, message, tokens = weakref.ref(dropped), recent.message, recent.tokens.tolist()
    del recent

    later = ours.sample([[user("a"), held.message, user("more")], [user("c"), message, user("more")]])
    assert extend_one_another([held, later[0]]) and later[1].tokens[: len(tokens)].tolist() == tokens
    assert dropped() is None and len(ours._model._replies._by_chat) == 3


def test_the_start_of_a_reply_is_continued_and_known_again(unchanged):
    chat = [user("hello"), {"role": "assistant", "content": "It is"}]
    (first,) = unchanged.sample(chat, seed=0)
    (second,) = unchanged.sample([*chat, first.message, user("more")])
    assert first.prompt_text.endswith("assistant\nIt is") and extend_one_another([first, second])


def test_a_step_leaves_no_stale_cache(model_folder, tmp_path):
    ours = plain.policy(model_folder)
    ours.forward_backward(ours.sample("hello", n=2), [1, -1])
    (before,) = ours.sample("hello", temperature=0)
    ours.optim_step(1e-2)
    (after,) = ours.sample("hello", temperature=0)

    plain.assert_logprobs([after.logprobs], plain.module(ours.save(tmp_path)), [after])
    assert not torch.allclose(before.logprobs, after.logprobs, atol=1e-2)
    assert (before.versions.unique().tolist(), after.versions.unique().tolist()) == ([0], [1])


def test_what_the_template_ignores_is_named_at_the_user_s_line(unchanged):
    with pytest.warns(UserWarning) as caught:
        unchanged.sample([user("hello") | {"mood": "calm"}], chat_template_kwargs={"enable_thinking": False})
    assert [(each.filename, str(each.message).split()[-1]) for each in caught] == [
        (__file__, '"enable_thinking".'),
        (__file__, '"mood".'),
    ]


@pytest.mark.slow
def test_a_policy_that_is_deleted_frees_its_weights_and_its_thread(model_folder):
    ours = plain.policy(model_folder)
    plain.train(ours, steps=1)
    weights, thread = weakref.ref(ours._model._model.module), ours._model._device._thread
    del ours
    gc.collect()
    assert weights() is None and not thread.is_alive()
