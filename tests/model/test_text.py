import json
import subprocess
import sys

import pytest

from tests import tiny
from tidemill.core.errors import InputError
from tidemill.model.text import Tokenizer

ASKED = [{"role": "user", "content": "Hi"}]
FOLLOWED = [*ASKED, {"role": "assistant", "content": "hello"}, {"role": "user", "content": "Again"}]


@pytest.mark.parametrize("end", [[tiny.END], []], ids=["finished", "cut off"])
def test_the_next_turn_keeps_the_sampled_ids(model_folder, end):
    tokenizer, ids = Tokenizer(model_folder), tiny.tokenizer().convert_tokens_to_ids
    prompt, rendered = tokenizer.render(ASKED), tokenizer.render(FOLLOWED)
    sampled = [*tokenizer.encode_chat(prompt), *ids(["he", "llo"]), *end]

    extended = tokenizer.extend(sampled, prompt, "hello", rendered)

    assert ids("hello") in tokenizer.encode_chat(rendered)
    assert extended[: len(sampled)] == sampled
    assert tokenizer.decode(extended, special=True) == rendered


def test_a_rewritten_history_is_not_extended(model_folder):
    tokenizer = Tokenizer(model_folder)
    assert tokenizer.extend([5, 6], tokenizer.render(ASKED), "goodbye", tokenizer.render(FOLLOWED)) is None


def test_end_ids_come_from_the_tokenizer_and_both_configs(tmp_path):
    tiny.save(tmp_path, eos_token_id=7)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [8, 9]}))
    assert Tokenizer(tmp_path).end_ids == {tiny.END, 7, 8, 9}


def test_an_answer_reads_without_its_end_token_or_stop_string(tmp_path):
    tokenizer = Tokenizer(tiny.save(tmp_path, eos_token_id=tiny.tokenizer().convert_tokens_to_ids("!")))
    assert tokenizer.completion_text(tokenizer.encode_text("a , b!")) == "a , b"
    assert tokenizer.completion_text(tokenizer.encode_text("a;b.c"), stop=[".", ";"]) == "a"


def test_a_model_with_no_chat_template_continues_the_text(tmp_path):
    assert Tokenizer(tiny.save(tmp_path, chat_template=None)).render(ASKED) == "Hi"


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    tiny.module("gpt2").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="tokenizer"):
        Tokenizer(tmp_path)


def test_engine_and_trainer_import_without_the_other_dependencies():
    absent = ["ray", "pydantic", "zmq", "msgspec", "tensordict", "pyarrow", "cloudpickle"]
    program = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
import tidemill.engine.embedded, tidemill.trainer.trainer, tidemill.model.text
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
