from pathlib import Path

import pytest

from tests import project
from tidemill import TidemillError
from tidemill.run.config.file import load_config
from tidemill.run.config.reference import reference
from tidemill.run.inputs.read import read_inputs

SMALLEST = '[model]\nname = "owner/model"\n[data]\ntrain = "t.jsonl"\n[reward]\nname = "exact_match"\n'
COLOCATED = "[engine]\nkind = 'vllm'\ncolocate = true\n"
BROADCAST = "[engine]\nkind = 'vllm'\nweight_sync = 'broadcast'\n"


def load(tmp_path, text, *overrides):
    (tmp_path / "c.toml").write_text(text)
    return load_config(tmp_path / "c.toml", overrides)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("[train]\nlerning_rate = 1", "no option train.lerning_rate. Did you mean train.learning_rate?"),
        ("[train]\ntemperature = 1", "Did you mean rollout.temperature?"),
        ("[train]\nzzz = 1", 'Those of [train] are "steps"'),
        ("[trian]\nsteps = 1", "no section [trian]. Did you mean [train]?"),
        ("[train]\nsteps = 0", "train.steps is 0. It should be greater than or equal to 1."),
        ("[train]\nsteps = true", "train.steps is true. It should be a valid integer."),
        ('[train]\nlearning_rate = "2e-5"', "with no quotes"),
        ("[train]\nlearning_rate = nan", "train.learning_rate is NaN"),
        ('[train]\nschedule = "cos"', "'constant', 'linear' or 'cosine'"),
        ("[train]\nschedule = cosine", "line 8, column 12). Text needs quotes"),
        ("[train]\nschedule = \u201ccosine\u201d", "Use straight quotes"),
        ("[scheduler.over_rollout]\nratio = 1", "scheduler.over_rollout.ratio is 1. It should be less than 1."),
        ("[scheduler.dynamic_timeout]\nenabled = true", "Did you mean scheduler.dynamic_timeout.enable?"),
        ("[scheduler.over_rolout]\nratio = 0.1", "Did you mean [scheduler.over_rollout]?"),
        ("[over_rollout]\nratio = 0.1", "Did you mean [scheduler.over_rollout]?"),
        (
            "[scheduler]\ndynamic_timeout = true",
            "Write [scheduler.dynamic_timeout], and under it a line such as enable",
        ),
        ("[scheduler]\nrunner_resource = { CPU = 1 }", "Did you mean scheduler.runner_resources?"),
        ("[scheduler]\nrunner_resources = { CPU = 'a' }", 'scheduler.runner_resources has "a"'),
        ("[rollout]\nstop = [1]", "rollout.stop has 1. It should be a valid string."),
        ('[rollout]\nstop = [""]', "empty string"),
        ("[rollout]\ngroup_size = 1", "answers are compared with each other"),
        ("[workflow]\nagent = 'a.py:f'\ntools = ['a.py:g']", "workflow.agent and workflow.tools are both set"),
        ("[workflow]\nmax_turns = 3", "workflow.max_turns is for an environment, tools or an agent"),
        ("[train]\nalgorithm = 'distill'", "Add [teacher]"),
        ("[teacher]\nname = 'big'", "[teacher] has no effect"),
        ("[mixture.a]\nweight = 2", "data.train and [mixture] are both set"),
        ("[mixture.a]\nweight = 0", "mixture.a.weight: Input should be greater than 0"),
        ("[mixture.a]\ntrain = 'x'", "mixture.a.train can't stand there"),
        ("[mixture.a.workflow]\nagnet = 'x'", "[mixture.a]: no option workflow.agnet. Did you mean workflow.agent?"),
        ("[mixture.a.workflow]\nmax_turns = 0", "[mixture.a]: workflow.max_turns is 0."),
        ("[auxiliary]\nname = 'judge'", "Write each as [auxiliary.LABEL]"),
        (
            "[auxiliary.j]\nname = 'j'\nurl = 'http://me:key@host'\n[workflow]\nname = 'own'",
            'auxiliary.j.url is "host".',
        ),
        ("[engine]\nkind = 'vllm'", "Set engine.replicas to start servers"),
        ("[engine]\nreplicas = 1\ncolocate = true", "engine.colocate is for servers"),
        (f"{COLOCATED}replicas = 1\n[train]\nmax_staleness = 1", "Set train.max_staleness to 0"),
        (f"{COLOCATED}replicas = 1\nweight_sync = 'broadcast'", "two processes on one GPU"),
        (f"{BROADCAST}replicas = 1\n[model.lora]\nrank = 2", "an adapter is small"),
        (f"{BROADCAST}urls = ['http://localhost:1']", "only for servers that the run starts"),
        (f"{COLOCATED}urls = ['http://localhost:1']", "Leave out engine.urls"),
        (f"{COLOCATED}replicas = 2\ngpus = 2\n[train]\nranks = 2", "is 4. It must be from 1 to train.ranks"),
        (f"{COLOCATED}replicas = 1\n[fleet]\nprovider = 'local'\ngpus = 1", "Set fleet.engines_per_node to 0"),
        ("[engine]\nkind = 'vllm'\nreplicas = 1\n[rollout]\ntop_k = 5", "after top_k and top_p"),
        ("[train]\nmax_staleness = 1\n[scheduler.over_rollout]\nratio = 0.1", "set one of them to 0"),
        ("[workflow]\nargs = " + "[" * 5000, "nested"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named_with_its_mend(tmp_path, extra, message):
    with pytest.raises(TidemillError) as refusal:
        load(tmp_path, SMALLEST + extra)
    assert str(refusal.value).startswith(str(tmp_path / "c.toml"))
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "model.name is missing"),
        (SMALLEST.partition("[reward]")[0], "no reward"),
        ("steps = 3\n" + SMALLEST, "Did you mean train.steps"),
        ('model = "owner/model"', r"Write \[model\]"),
    ],
)
def test_what_is_missing_or_misplaced_is_named(tmp_path, text, message):
    with pytest.raises(TidemillError, match=message):
        load(tmp_path, text)


def test_paths_are_relative_to_the_file_and_an_override_may_name_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "project/weights").mkdir(parents=True)
    config = project.make(tmp_path / "project", "weights")
    (tmp_path / "train.jsonl").touch()
    monkeypatch.chdir(tmp_path)
    loaded = load_config("project/config.toml", ["data.eval=train.jsonl"])
    assert (loaded.data.train, loaded.data.eval) == (config.parent / "train.jsonl", tmp_path / "train.jsonl")
    assert (loaded.model.name, loaded.reward.name) == (f"{config.parent}/weights", f"{config.parent}/reward.py:score")
    assert load_config(config, ["data.eval="]).data.eval is None


def test_an_override_has_its_option_s_type(tmp_path):
    overrides = ["train.steps=7", "train.learning_rate=1", "data.answer_column=2024", 'rollout.stop=["\\n"]']
    config = load(tmp_path, SMALLEST, *overrides)
    assert (config.train.steps, config.train.learning_rate) == (7, 1.0)
    assert (config.data.answer_column, config.rollout.stop) == ("2024", ["\n"])
    with pytest.raises(TidemillError, match=r"--set: no option step\. Did you mean train\.steps"):
        load(tmp_path, SMALLEST, "step=7")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_means_the_same(tmp_path, encoding):
    (tmp_path / "windows.toml").write_text(SMALLEST, encoding=encoding, newline="\r\n")
    assert load_config(tmp_path / "windows.toml") == load(tmp_path, SMALLEST)


def test_an_override_of_an_argument_is_read_as_toml(tmp_path):
    overrides = ["workflow.environment=treasure", "workflow.args.notes=2", "workflow.args.title=two"]
    assert load(tmp_path, SMALLEST, *overrides).workflow.args == {"notes": 2, "title": "two"}


def test_the_reference_is_that_of_the_code():
    assert (Path(__file__).parents[3] / "docs/reference/config.md").read_text() == reference(), "run `make docs`"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.mini_batches=9"], "each needs one of a step's 8 tasks"),
        (["train.algorithm=sft", "train.resample_rounds=1"], "acts on rewards"),
        (["model.lora.merge=true"], "while its rank is 0"),
        (["lora.rank=8"], "Did you mean model.lora.rank?"),
        (["reward.parts.a.name=number"], "both set"),
        (["reward.name=", "reward.parts.a.weight=2"], "reward.parts.a.name is missing"),
        (["reward.name=", "reward.parts.a.name=number", "reward.parts.a.wieght=2"], "a.wieght is no option"),
        (["reward.name=", "reward.parts=['number']"], "Write each part as"),
        (["reward.name=number", "reward.args.tolerence=1"], 'takes no "tolerence"'),
        (["reward.name=number"], "line 1: number needs an answer with a number"),
        (["reward.name=regex"], 'no column "pattern", which the reward takes unless in reward.args'),
        (["reward.name=regex", "reward.args.pattern=("], "can't use the pattern"),
        (["train.algorithm=sft", "data.answer_column=text"], 'no column "completion" or "answer"'),
        (["train.loss=missing.py:loss"], "missing.py"),
    ],
)
def test_a_method_or_reward_that_cannot_work_is_refused_before_a_model_loads(tmp_path, overrides, message):
    (tmp_path / "c.toml").write_text(SMALLEST)
    project.write_lines(tmp_path / "t.jsonl", [{"prompt": "?", "answer": "none"}])
    with pytest.raises(TidemillError) as refusal:
        read_inputs(tmp_path / "c.toml", overrides)
    assert message in str(refusal.value)
