"""What `tidemill export` writes is read by plain transformers and peft, and is the model that was trained."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

from tests import architectures, project, sweep, tiny
from tests.chat import families
from tests.project import invoke, invoke_for_json
from tidemill.core.errors import InputError, RunError
from tidemill.model.config import LoraConfig
from tidemill.run.folder.manifest import describe
from tidemill.run.folder.model_digest import digest_models
from tidemill.run.folder.run_folder import Progress, RunFolder
from tidemill.run.inputs.read import read_inputs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def stopped_run(root, base, rank=0, learning_rate=1e-3, overrides=()):
    """A run's folder with only a checkpoint. Returns it, and samples of that checkpoint's model."""
    inputs = read_inputs(project.make(root, base), [f"model.lora.rank={rank}", *overrides])
    (run := RunFolder(root / "run")).path.mkdir()
    run.roll_back(describe(inputs) | {"models": digest_models(inputs.config)})
    model, trainer = sweep.trained(base, LoraConfig(rank=rank), learning_rate=learning_rate)
    with run.new_checkpoint(Progress(1), 1) as checkpoint:
        trainer.optimizer.begin_save(checkpoint).result()
    return run.path, sweep.sampled(model)


def in_bfloat16(folder, name="qwen3"):
    """As models are released. Its final norm stays in float32, as a few weights do in some."""
    architectures.module(name).to(torch.bfloat16).save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"].float()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tiny.tokenizer().save_pretrained(folder)
    return folder


def types(folder):
    return {name: weight.dtype for name, weight in load_file(folder / "model.safetensors").items()}


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "qwen3_5/tied", "gemma3", "gpt_oss"])
def test_a_checkpoint_comes_out_as_the_base_with_the_trained_weights(name, rank, tmp_path):
    tiny.tokenizer().save_pretrained(base := architectures.save(tmp_path / "base", name))
    run, samples = stopped_run(tmp_path, base, rank)
    invoke("export", run, out := tmp_path / "out")
    sweep.assert_same_model(out, base)
    assert sweep.gap(sweep.plain(out), samples) < sweep.TOLERANCE < sweep.gap(sweep.plain(base), samples) / 10
    if rank:
        invoke("export", run / "checkpoints/step-000001", adapter := tmp_path / "adapter", "--adapter")
        assert not list(adapter.glob("model*"))
        assert sweep.gap(peft.PeftModel.from_pretrained(sweep.plain(base), adapter), samples) < sweep.TOLERANCE


def test_a_finished_run_comes_with_its_tokenizer_its_template_and_a_card_of_its_results(unbroken, tmp_path):
    printed = invoke_for_json("export", unbroken.folder, out := tmp_path / "new/my-model")
    assert (printed["step"], printed["dtype"], printed["rounding_error"]) == (4, "float32", 0)
    assert project.weights(out).equal(project.weights(unbroken.model))
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == tiny.CHAT_TEMPLATE
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == tiny.END
    assert not any(path.name.startswith((".", "tidemill")) for path in out.iterdir())

    card, (before, *_, after) = ModelCard.load(out / "README.md"), unbroken.metrics
    assert (card.data.library_name, card.data.tags) == ("transformers", ["tidemill", "grpo"])
    rewards = [line["eval/reward"] for line in (before, after)]
    assert (
        f"| `eval.jsonl` | 2 of 2 | {rewards[0]:.3f} | {rewards[1]:.3f} | {rewards[1] - rewards[0]:+.3f} (" in card.text
    )
    assert "`model`, trained with Tidemill by `grpo` for 4 steps." in card.text
    assert "| `reward.name` | `reward.py:score` |" in card.text and "/tmp" not in str(card)


@pytest.mark.slow
@pytest.mark.parametrize("lists_tools", [False, True])
def test_the_card_says_if_the_template_alone_does_not_give_the_prompts_of_training(lists_tools, tmp_path):
    base = families.save(tmp_path / "base", "qwen3") if lists_tools else tiny.save(tmp_path / "base")
    tiny.module(vocab_size=len(transformers.AutoTokenizer.from_pretrained(base))).save_pretrained(base)
    run, _ = stopped_run(tmp_path, base, overrides=["workflow.environment=treasure"])
    invoke("export", run, out := tmp_path / "out")
    assert ("were described in the first message" in (out / "README.md").read_text()) != lists_tools


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_each_weight_has_the_type_that_it_has_in_the_base(rank, tmp_path):
    run, _ = stopped_run(tmp_path, base := in_bfloat16(tmp_path / "base"), rank, learning_rate=1e-2)
    assert "Warning" not in invoke("export", run, tmp_path / "out").stderr
    invoke("export", run, tmp_path / "exact", "--dtype", "float32")
    assert types(tmp_path / "out") == types(base) and set(types(tmp_path / "exact").values()) == {torch.float32}
    rounded, exact = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "exact"))
    assert all(weight.equal(exact[name].to(weight.dtype)) for name, weight in rounded.items())
    dtypes = [json.loads((tmp_path / name / "config.json").read_text())["dtype"] for name in ("out", "exact")]
    assert dtypes == ["bfloat16", "float32"]


@pytest.mark.slow
def test_rounding_that_undoes_the_training_is_named(tmp_path):
    run, _ = stopped_run(tmp_path, in_bfloat16(tmp_path / "base"), learning_rate=1e-6)
    assert re.search(
        r"moved the weights (9\d|100)% as far as training did", invoke("export", run, tmp_path / "out").stderr
    )


@pytest.mark.slow
def test_a_checkpoint_of_a_run_that_began_from_an_adapter_has_that_merged_in(tmp_path):
    tiny.tokenizer().save_pretrained(base := architectures.save(tmp_path / "base", "qwen3"))
    invoke("export", stopped_run(tmp_path / "first", base, 4)[0], adapter := tmp_path / "adapter", "--adapter")
    inputs = read_inputs(project.make(tmp_path, adapter))
    (run := RunFolder(tmp_path / "run")).path.mkdir()
    run.roll_back(describe(inputs))
    model = sweep.load_model(base, inputs.config.model)
    with run.new_checkpoint(Progress(1), 1) as checkpoint:
        sweep.Trainer(model, sweep.TrainerConfig()).optimizer.begin_save(checkpoint).result()
    invoke("export", run.path, tmp_path / "out")
    assert sweep.gap(sweep.plain(tmp_path / "out"), sweep.sampled(model)) < sweep.TOLERANCE


def test_bad_input_gets_one_message_and_leaves_nothing(unbroken, tmp_path):
    run, out = unbroken.folder, tmp_path / "new/out"
    (tmp_path / "notes.txt").write_text("mine")
    for arguments, message in [
        ([run, tmp_path], "is no empty folder"),
        ([run, tmp_path / "notes.txt"], "is no empty folder"),
        ([run, tmp_path / "notes.txt/out"], "can't be written"),
        ([tmp_path, out], "is no run's folder"),
        ([run / "checkpoints/step-000003", out], 'The run has "step-000002" and "step-000004"'),
        ([run, out, "--adapter"], "has no adapter"),
        ([run, out, "--best"], "takes train.keep_best"),
    ]:
        with pytest.raises(InputError, match=re.escape(message)):
            invoke("export", *arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.slow
def test_a_damaged_checkpoint_a_changed_base_and_a_full_disk_leave_nothing(tmp_path, model_folder, monkeypatch):
    run, _ = stopped_run(tmp_path, base := shutil.copytree(model_folder, tmp_path / "base"))
    file, out = run / "checkpoints/step-000001/weights.safetensors", tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr("tidemill.model.loading.saving.save_file", lambda *_: open("/dev/full", "wb", 0).write(b"x"))  # noqa: PTH123, SIM115
        invoke("export", run, out)
    weights = {name: each.clone() for name, each in load_file(file).items()}
    save_file(weights | {"lm_head.weight": weights["lm_head.weight"] / 0}, file)
    (file.parent / "checksums.json").unlink()  # as an earlier release left it
    with pytest.raises(InputError, match=r"lm_head\.weight is not finite"):
        invoke("export", run, out)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"weights\.safetensors is damaged"):
        invoke("export", run, out)
    save_file(weights, file)
    tiny.save(base, initializer_range=0.5)
    with pytest.raises(InputError, match="differs in its"):
        invoke("export", run, out)
    assert not out.exists()
