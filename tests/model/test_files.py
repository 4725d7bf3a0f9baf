"""What was saved beside the weights is used, sent to other nodes and saved again."""

import json

import peft
import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests import tiny
from tidemill.core.errors import InputError
from tidemill.model.files import config_and_tokenizer_files, unpacked
from tidemill.model.source import find_pretrained
from tidemill.model.text import Tokenizer

HELLO = [{"role": "user", "content": "Hello."}]
RESPONSE_TEMPLATE = {"start_anchor": "<s>assistant\n", "fields": {"content": {"close": "</s>"}}}


def save_adapter(base, folder, base_name=None, tokens=None):
    """With `tokens`, the embeddings are resized to that many."""
    module = AutoModelForCausalLM.from_pretrained(base)
    module.resize_token_embeddings(tokens, mean_resizing=False)
    adapted = peft.get_peft_model(module, peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))
    adapted.peft_config["default"].base_model_name_or_path = base_name or str(base)
    adapted.save_pretrained(folder, save_embedding_layers=bool(tokens))
    return folder


@pytest.fixture(params=["from its folders", "from the files sent", "saved again"])
def load(request, tmp_path_factory):
    def load(name):
        folder, adapter = find_pretrained(str(name), weights=True)
        if request.param == "from the files sent":
            with unpacked(config_and_tokenizer_files(folder, adapter)) as sent:
                return Tokenizer(sent)
        tokenizer = Tokenizer(folder, adapter=adapter)
        if request.param == "saved again":
            AutoConfig.from_pretrained(folder).save_pretrained(saved := tmp_path_factory.mktemp("saved"))
            tokenizer.save(saved)
            return Tokenizer(saved)
        return tokenizer

    return load


def test_an_adapter_s_own_tokenizer_template_and_end_tokens_are_used(model_folder, tmp_path, load):
    own = tiny.tokenizer("Its own")
    own.add_tokens(["<think>"])
    own.save_pretrained(save_adapter(model_folder, tmp_path, tokens=len(own)))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [8]}))
    tokenizer = load(tmp_path)
    assert tokenizer.encode_text("<think>") == [len(own) - 1]
    assert (tiny.rendered(tokenizer, HELLO), tokenizer.end_ids) == ("Its own", {tiny.END, 8})


def test_what_an_adapter_lacks_comes_from_its_base(tmp_path, load):
    base = tiny.save(tmp_path / "base", chat_template="The base's")
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": 9}))
    AutoConfig.from_pretrained(base).save_pretrained(adapter := save_adapter(base, tmp_path / "adapter"))
    tokenizer = load(adapter)
    assert (tiny.rendered(tokenizer, HELLO), tokenizer.end_ids) == ("The base's", {tiny.END, 9})


@pytest.mark.parametrize("file", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"])
def test_an_adapter_s_template_replaces_all_of_its_base_s(tmp_path, file):
    base = tiny.save(tmp_path / "base", chat_template={"default": "The base's", "tool_use": "The base's"})
    settings = json.loads((base / "tokenizer_config.json").read_text()) | {"chat_template": "Its own"}
    adapter = save_adapter(base, tmp_path / "adapter")
    (adapter / file).write_text(json.dumps(settings) if file.endswith("json") else "Its own")
    Tokenizer(base, adapter=adapter).save(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == "Its own"


@pytest.mark.parametrize("as_files", [True, False], ids=["a folder of them", "a list in the config"])
def test_named_templates_and_the_response_template_are_sent_and_saved(tmp_path, as_files):
    templates = {"default": "A", "tool_use": "B"}
    own = tiny.tokenizer(templates)
    own.response_template = RESPONSE_TEMPLATE
    own.save_pretrained(model := tiny.save(tmp_path / "model", chat_template=None), save_jinja_files=as_files)
    with unpacked(config_and_tokenizer_files(model)) as sent:
        tokenizer = Tokenizer(sent)
    tokenizer.save(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (saved.chat_template, saved.response_template) == (templates, RESPONSE_TEMPLATE)


def test_a_template_that_only_the_processor_has_is_used(tmp_path, load):
    tiny.save(tmp_path, chat_template=None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "The processor's"}))
    assert tiny.rendered(load(tmp_path), HELLO) == "The processor's"


def test_the_processor_s_configs_and_the_generation_config_are_saved_as_they_came(tmp_path):
    model, names = tiny.save(tmp_path / "model"), ["processor", "preprocessor", "video_preprocessor", "generation"]
    for name in names:
        (model / f"{name}_config.json").write_text(json.dumps({"of": name}))
    Tokenizer(model).save(tmp_path)
    assert [json.loads((tmp_path / f"{name}_config.json").read_text())["of"] for name in names] == names


def test_a_replica_is_told_of_resized_embeddings(model_folder, tmp_path):
    files = config_and_tokenizer_files(model_folder, save_adapter(model_folder, tmp_path, tokens=320))
    assert json.loads(files["config.json"])["vocab_size"] == 320


def test_a_model_beside_an_adapter_is_its_base(tmp_path):
    save_adapter(tiny.save(tmp_path), tmp_path, "owner/another")
    assert find_pretrained(str(tmp_path), weights=True) == (tmp_path, tmp_path)


def test_an_adapter_of_an_adapter_is_refused(model_folder, tmp_path):
    first = save_adapter(model_folder, tmp_path / "first")
    with pytest.raises(InputError, match="holds an adapter too"):
        find_pretrained(str(save_adapter(model_folder, tmp_path / "second", str(first))), weights=True)
