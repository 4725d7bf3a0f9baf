import json
import subprocess
import sys

import pytest

from tests import tiny
from tidemill.core.errors import InputError
from tidemill.model.text import Tokenizer


def test_end_ids_come_from_the_tokenizer_and_both_configs(tmp_path):
    tiny.save(tmp_path, eos_token_id=7)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [8, 9]}))
    assert Tokenizer(tmp_path).end_ids == {tiny.END, 7, 8, 9}


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    tiny.module("gpt2").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="tokenizer"):
        Tokenizer(tmp_path)


@pytest.mark.slow
def test_engine_and_trainer_import_without_the_other_dependencies():
    absent = ["ray", "pydantic", "zmq", "msgspec", "tensordict", "pyarrow", "cloudpickle"]
    program = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
import tidemill.engine.embedded, tidemill.trainer.trainer, tidemill.model.text
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
