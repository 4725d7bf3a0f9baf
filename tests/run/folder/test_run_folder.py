"""What a second start in a run's folder refuses, warns of and leaves alone. No model is loaded."""

import json
import os
import re
import shutil
import sys
from functools import partial

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import tidemill
from tests import hub, project, tiny
from tests.model.test_files import save_adapter
from tidemill.core.errors import InputError
from tidemill.model.source import find_pretrained
from tidemill.run.evaluation.target import load_target
from tidemill.run.folder import model_digest
from tidemill.run.folder.base_model import check_base_of_adapter
from tidemill.run.folder.manifest import describe, differences
from tidemill.run.folder.run_folder import Progress, RunFolder
from tidemill.run.inputs.read import read_inputs


class Run:
    """A run's folder, filled as the loop would fill it."""

    def __init__(self, root, model, reward=project.REWARD):
        self.root, self.base = root, shutil.copytree(model, root / "base")
        self.config, self.folder = project.make(root, self.base, reward), RunFolder(root / "run")
        self.folder.path.mkdir()

    def manifest(self, overrides):
        inputs = read_inputs(self.config, overrides)
        return describe(inputs) | {"models": model_digest.digest_models(inputs.config)}

    def stop_at(self, step, *overrides, keep=2, is_interim=False):
        self.folder.roll_back(self.manifest(overrides))
        self.folder.metrics.append([{"step": step}])
        with self.folder.new_checkpoint(Progress(step, is_interim=is_interim), keep) as checkpoint:
            (checkpoint / "weights.safetensors").touch()

    def save(self, step, merged=False):
        with self.folder.new_model(step, merged, print) as model:
            (model / ("model.safetensors" if merged else "adapter_model.safetensors")).write_text(str(step))

    def check(self, *overrides):
        return self.folder.check(self.manifest(overrides))

    def use(self, reward):
        self.config = {"model": {"name": self.base}, "data": {"train": self.root / "train.jsonl"}, "reward": reward}


@pytest.fixture
def run(tmp_path, model_folder):
    return Run(tmp_path, model_folder)


def edit(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def change_a_weight(model, index=5):
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"].view(-1)[index] += 1
    save_file(weights, model / "model.safetensors", {"format": "pt"})


def test_a_merged_model_serves_a_command_that_asks_for_none_but_not_the_reverse(run):
    run.stop_at(4)
    run.save(4)
    assert not run.folder.is_finished(4, merged=True)
    run.save(4, merged=True)
    assert run.folder.is_finished(4, merged=False)


def test_a_model_whose_weights_are_gone_is_saved_again(run):
    run.save(4)
    (run.folder.model / "adapter_model.safetensors").unlink()
    assert not run.folder.has_model(4, merged=False)


def test_earlier_models_and_the_user_s_files_are_kept(run):
    run.save(2)
    (run.folder.model / "notes").mkdir()
    for name in ("README.md", "notes/scores.txt"):
        (run.folder.model / name).write_text("mine")
    run.save(2, merged=True)
    run.save(4)
    found = {
        str(file.relative_to(run.folder.path)): file.read_text() for file in run.folder.path.rglob("*.safetensors")
    }
    assert found == {
        "model-step-000002/adapter_model.safetensors": "2",
        "model-step-000002-2/model.safetensors": "2",
        "model/adapter_model.safetensors": "4",
    }
    assert [(run.folder.model / name).read_text() for name in ("README.md", "notes/scores.txt")] == ["mine"] * 2


def test_checkpoints_that_were_to_be_kept_or_hold_a_user_s_file_stay(run):
    run.stop_at(1, keep=100)
    run.stop_at(2, keep=1)
    (run.folder.checkpoints()[-1] / "notes.txt").touch()
    for step in (3, 4):
        run.stop_at(step, keep=1)
    assert [int(each.name[5:]) for each in run.folder.checkpoints()] == [1, 2, 4]


def test_a_checkpoint_by_time_displaces_none_by_steps(run):
    kept = []
    for step in range(1, 10):
        run.stop_at(step, is_interim=step % 4 > 0)
        kept.append("".join(each.name[-1] for each in run.folder.checkpoints()))
    assert kept == ["1", "12", "23", "34", "45", "46", "47", "48", "489"]


@pytest.mark.parametrize(
    ("change", "is_kept"), [("train.max_staleness=1", True), ("reward.timeout_s=9", False), ("train.seed=1", False)]
)
def test_a_journal_goes_once_its_rewards_or_tasks_might_be_others(run, change, is_kept):
    run.folder.roll_back(run.manifest([]))
    run.folder.journal.touch()
    assert bool(run.check(change)) == (change != "train.seed=1")
    run.folder.roll_back(run.manifest([change]))
    assert run.folder.journal.exists() == is_kept


@pytest.mark.parametrize("is_of_first_release", [False, True])
def test_records_whose_checkpoints_were_deleted_are_not_started_over(run, is_of_first_release):
    run.stop_at(4)
    shutil.rmtree(run.folder.checkpoints()[0])
    if is_of_first_release:
        stored = run.folder.stored_manifest()
        (run.folder.path / "run.json").write_text(
            json.dumps({k: v for k, v in stored.items() if k != "has_checkpoint"})
        )
    with pytest.raises(InputError, match="records of 4 steps, but its checkpoints and its model are gone"):
        run.check()


def test_a_crash_before_the_first_checkpoint_starts_over_with_any_code_and_weights(run):
    run.folder.roll_back(run.manifest([]))
    run.folder.metrics.append([{"step": 2}])
    change_a_weight(run.base)
    assert run.check() == []


EDITS = {
    "weights": change_a_weight,
    "config": lambda model: edit(model / "config.json", rms_norm_eps=0.1),
    "tokenizer": lambda model: edit(model / "tokenizer_config.json", eos_token="<s>"),
    "chat template": lambda model: (model / "chat_template.jinja").write_text("Another"),
    "end tokens": lambda model: edit(model / "generation_config.json", eos_token_id=[2, 8]),
    "adapter": lambda model: save_adapter(model, model),
}


@pytest.mark.parametrize("part", EDITS)
def test_a_model_edited_in_place_is_refused_until_its_digest_is_deleted(run, part):
    run.stop_at(2)
    EDITS[part](run.base)
    before = project.contents(run.folder.path)
    with pytest.raises(InputError, match=f'model.name, .* has changed in its {part}[.].* delete "models" from'):
        tidemill.train(run.config, out=run.folder.path)
    assert project.contents(run.folder.path) == before
    edit(run.folder.path / "run.json", models={})
    assert run.check() == []


def test_a_checkpoint_is_not_evaluated_on_another_base(run):
    run.stop_at(2)
    assert load_target(str(run.folder.path), None, None, None, []).checkpoint
    change_a_weight(run.base)
    with pytest.raises(InputError, match="differs in its weights"):
        load_target(str(run.folder.path), None, None, None, [])


def test_a_run_s_adapter_is_not_trained_further_on_another_base(run):
    run.stop_at(2)
    save_adapter(run.base, run.folder.model)
    check_base_of_adapter(adapter := find_pretrained(str(run.folder.model), weights=True))
    change_a_weight(run.base)
    with pytest.raises(InputError, match="differs in its weights"):
        check_base_of_adapter(adapter)


@pytest.mark.parametrize("section", ["teacher", "auxiliary.judge"])
def test_another_teacher_or_judge_under_the_same_name_is_refused(run, section):
    other = shutil.copytree(run.base, run.root / "other")
    overrides = [
        f"{section}.name={other}",
        "train.algorithm=distill" if section == "teacher" else "workflow.environment=treasure",
    ]
    run.stop_at(2, *overrides)
    change_a_weight(other)
    with pytest.raises(InputError, match=f"{section}.name, .* has changed in its weights"):
        run.check(*overrides)


def test_a_new_revision_on_the_hub_is_refused_and_the_old_one_may_be_named(run, monkeypatch):
    monkeypatch.setattr(
        "huggingface_hub.constants.HF_HUB_CACHE", str(hub.cache_with(run.root / "hub", run.base, "a/b"))
    )
    run.stop_at(2, "model.name=a/b")
    (old,) = run.root.glob("hub/*/snapshots/*")
    change_a_weight(shutil.copytree(old, old.with_name("1" * 40)))
    (old.parents[1] / "refs/main").write_text("1" * 40)
    with pytest.raises(InputError, match=f"and was {old}, has changed in its weights"):
        run.check("model.name=a/b")
    assert run.check(f"model.name={old}") == []


def test_a_model_may_move_be_sharded_and_gain_files(run):
    run.stop_at(2)
    moved = shutil.copytree(run.base, run.root / "moved", ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(run.base).save_pretrained(moved, max_shard_size="40KB")
    shutil.copy(run.base / "config.json", moved)
    edit(moved / "config.json", transformers_version="9.0.0")
    (moved / "scores.json").write_text("{}")
    assert run.check(f"model.name={moved}") == []
    with pytest.raises(InputError, match=r"model\.name"):
        run.check(f"model.name={tiny.save(run.root / 'another')}")


def test_large_weights_are_sampled_and_a_rewrite_that_the_sample_misses_is_named(run, monkeypatch):
    monkeypatch.setattr(model_digest, "SAMPLE_BYTES", 4096)
    os.utime(run.base / "model.safetensors", (0, 0))
    run.stop_at(2)
    change_a_weight(run.base, 1000)
    assert run.check() == ["the weights of model.name were written again, though a sample of them is equal"]
    change_a_weight(run.base, -1)
    with pytest.raises(InputError, match="has changed in its weights"):
        run.check()


CODE = '''
import dataclasses, enum, functools, re, time
import beside_{unique} as beside
from tidemill import Workflow

LIMITS, PATTERN = {{"low": 1, "tags": {{"a", "b", "c"}}}}, re.compile("yes")

@functools.cache
def helper(text):
    return len(text) + 2

@dataclasses.dataclass
class Options:
    scale: float = 3.5

class Kind(enum.Enum):
    ONE = 1

def score(response, answer):
    import lazy
    found = bool(PATTERN.match(answer)) + Kind.ONE.value
    return helper(response) + LIMITS["low"] + beside.bonus() + Options().scale + found

def tool(text: str) -> str:
    """Repeats."""
    return text * 5

class Flow(Workflow):
    @staticmethod
    def turns():
        return 6

def loss(batch):
    return -batch.logprobs * 7
'''
WITH_CODE = ["train.loss=reward.py:loss", "workflow.name=reward.py:Flow"]


@pytest.fixture
def code(run, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    unique = re.sub(r"\W", "_", run.root.name)
    (run.root / f"beside_{unique}.py").write_text("def bonus():\n    return 8\n")
    (run.root / "lazy.py").write_text("VALUE = 9\n")
    (run.root / "reward.py").write_text(CODE.format(unique=unique))

    def replace(old, new):
        for file in run.root.glob("*.py"):
            file.write_text(file.read_text().replace(old, new))
        monkeypatch.delitem(sys.modules, f"beside_{unique}")

    return replace


@pytest.mark.parametrize(
    ("old", "key"),
    [(old, "reward.name") for old in ('"low": 1', '"yes', "+ 2", "= 3.5", "return 8", "= 9")]
    + [("return 6", "workflow.name")],
)
def test_mended_code_is_named_and_goes_on(run, code, old, key):
    run.stop_at(2, *WITH_CODE)
    code(old, f"{old}1")
    assert run.check(*WITH_CODE) == [f"the code of {key} in {run.root / 'reward.py'} has changed"]


def test_a_tool_s_new_description_is_named(run, code):
    run.stop_at(2, tools := 'workflow.tools=["reward.py:tool"]')
    code("Repeats.", "Echoes.")
    assert run.check(tools) == [f"the code of workflow.tools[0] in {run.root / 'reward.py'} has changed"]


def test_an_edited_loss_is_refused(run, code):
    run.stop_at(2, *WITH_CODE)
    code("* 7", "* 8")
    with pytest.raises(InputError, match=r'the code of train\.loss has changed.* delete "code" from'):
        run.check(*WITH_CODE)


def test_code_may_move_and_gain_comments(run, code, tmp_path_factory):
    run.stop_at(2, *WITH_CODE)
    code("import dataclasses", "# A comment.\nimport dataclasses")
    run.config = shutil.copytree(run.root, tmp_path_factory.mktemp("moved") / "project") / "config.toml"
    assert run.check(*WITH_CODE) == []


def test_another_file_of_the_same_name_is_refused_unless_the_first_is_gone(run):
    run.stop_at(2)
    other = project.make(run.root / "other", run.base, "def score(response, answer):\n    return 1\n").parent
    with pytest.raises(InputError, match="which is still there, and is now other code in"):
        run.check(f"reward.name={other}/reward.py:score")
    (run.root / "reward.py").unlink()
    assert len(run.check(f"reward.name={other}/reward.py:score")) == 1


def scaled(response, answer, scale=1, words=()):
    return scale * len(response)


def negated(response, answer, scale=1, words=()):
    return -scale * len(response)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"name": partial(scaled, scale=2)}, {"name": partial(scaled, scale=3)}),
        ({"name": partial(scaled, scale=2)}, {"name": partial(negated, scale=2)}),
        ({"name": scaled, "args": {"words": {"a"}}}, {"name": scaled, "args": {"words": {"b"}}}),
    ],
)
def test_other_arguments_from_python_are_refused(run, first, second):
    run.use(first)
    run.stop_at(2)
    assert run.check() == []
    run.use(second)
    with pytest.raises(InputError, match=r"reward\.name has other arguments"):
        run.check()


def test_another_lambda_or_closure_is_named(run):
    def weighted(weight):
        return lambda response, answer: weight * len(response)

    run.use({"name": weighted(1)})
    run.stop_at(2)
    run.use({"name": weighted(1)})
    assert run.check() == []
    run.use({"name": weighted(2)})
    assert run.check() == ["the code of reward.name has changed"]


def test_an_object_that_cannot_be_looked_into_stops_no_run(run):
    class Proxy:
        @property
        def __dict__(self):
            raise RuntimeError("not connected")

    proxy = Proxy()
    run.use({"name": lambda response, answer: proxy.score(response)})
    run.stop_at(2)
    assert run.check() == []


def test_resumable_keys_that_bear_on_what_is_learnt_are_named(run):
    run.stop_at(2, "train.schedule=cosine")
    assert run.check("train.schedule=cosine", "model.dtype=bfloat16", "train.steps=9", "train.eval_every=1") == [
        'model.dtype was "auto", and is now "bfloat16"',
        "train.steps was 4, and is now 9",
    ]


@pytest.mark.parametrize(("was", "now", "count"), [("hermes", None, 0), ("hermes", "llama", 1), ("llama", None, 1)])
def test_the_first_release_s_default_tool_parser_resumes_with_none_named(run, was, now, count):
    stored, given = run.manifest([]), run.manifest([])
    stored["config"]["workflow"]["tool_parser"], given["config"]["workflow"]["tool_parser"] = was, now
    assert len(differences(stored, given)) == count
