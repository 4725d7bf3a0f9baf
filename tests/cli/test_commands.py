import os
import subprocess
import sys

import pytest

from tests import hub, project
from tests.project import command, invoke
from tidemill import recipes
from tidemill.core.errors import InputError
from tidemill.run.inputs.read import read_inputs


@pytest.fixture(scope="module")
def empty_hub(tmp_path_factory):
    with hub.mirror({}, says_why=True) as mirror:
        yield os.environ | mirror.environment(tmp_path_factory.mktemp("cache"))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", "Did you mean train.steps?"),
        ("data.train=trian.jsonl", 'trian.jsonl: no such file. Did you mean "train.jsonl"?'),
        slow("data.prompt_column=request", 'line 1: no column "request". The columns are "prompt" and "answer"'),
        slow("data.answer_column=gold", 'no column "gold", which the reward takes'),
        slow("data.eval=broken.jsonl", "broken.jsonl, line 2: not JSON"),
        ("model.name=nobody/nothing", 'no folder or hub model "nobody/nothing"'),
        slow("model.name=./nowhere", "no folder"),
        slow("reward.name=exact", 'Built in: "exact_match"'),
        ("reward.name=reward.py:grade", 'has no "grade". It defines "score"'),
        slow("reward.name=rewards.py:score", 'Did you mean "reward.py"?'),
        slow("reward.name=reward:score", 'write "reward.py:score"'),
        slow("workflow.name=reward.py:score", "not a class derived from tidemill.Workflow"),
        slow("model.context_length=5", "6 of 6 prompts are too long"),
    ],
)
def test_bad_input_gets_one_message_before_any_model_loads(tmp_path, model_folder, empty_hub, override, message):
    config = project.make(tmp_path, model_folder)
    (tmp_path / "broken.jsonl").write_text('{"prompt": "a", "answer": "b"}\n{"prompt": "a\n')
    finished = command("train", config, "--set", override, env=empty_hub)
    assert (finished.returncode, finished.stdout) == (2, "")
    assert finished.stderr.startswith("Error: ") and finished.stderr.count("\n") == 1
    assert message in finished.stderr
    assert not (tmp_path / "runs").exists()


def test_a_reward_that_cannot_be_imported_shows_its_own_traceback_only(tmp_path, model_folder):
    finished = command("train", project.make(tmp_path, model_folder, reward="import math\nimport no_such_grader\n"))
    assert finished.returncode != 0
    assert 'reward.py", line 2' in finished.stderr and "No module named 'no_such_grader'" in finished.stderr
    assert finished.stderr.count("File ") == 1


def test_a_folder_that_is_not_a_run_is_refused_untouched(tmp_path, model_folder):
    config = project.make(tmp_path, model_folder)
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis/metrics.jsonl").write_text("mine")
    before = project.contents(tmp_path / "thesis")
    finished = command("train", config, "--out", tmp_path / "thesis")
    assert (finished.returncode, "is not a run's folder" in finished.stderr) == (2, True)
    assert project.contents(tmp_path / "thesis") == before


@pytest.mark.slow
def test_check_shows_prompts_whole_and_as_text_and_counts_those_too_long(tmp_path, model_folder):
    config = project.make(tmp_path, model_folder)
    tricky = "[bold]a[/bold] :smile: \x1b[2J " + "long " * 15
    rows = [
        {"prompt": tricky, "answer": "007"},
        {"prompt": "x" * 500, "answer": "1"},
        {"prompt": "y" * 106, "answer": ""},
    ]
    project.write_lines(tmp_path / "train.jsonl", rows)
    finished = command("check", config)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert "<s>user\n" + tricky.replace("\x1b", r"\x1b") + "</s>" in finished.stdout
    assert 'answer: "007"' in finished.stdout and "x" * 500 in finished.stdout
    assert "1 of 3 prompts are too long for the context of 128 tokens (line 2 has 519)" in finished.stdout
    assert "1 of 3 prompts leave less than rollout.max_new_tokens" in finished.stdout


@pytest.mark.parametrize("recipe", [[], ["quickstart"], ["environment"], ["agent"], ["distill"]])
def test_init_writes_a_valid_recipe_and_overwrites_nothing(tmp_path, recipe):
    assert invoke("init", *recipe, tmp_path / "mine").exit_code == 0
    assert read_inputs(tmp_path / "mine/config.toml").count("eval")
    before = project.contents(tmp_path)
    with pytest.raises(InputError, match=r"already has.*config\.toml"):
        invoke("init", *recipe, tmp_path / "mine")
    assert project.contents(tmp_path) == before


@pytest.mark.parametrize("config", ["config.toml", "nodes.toml"])
@pytest.mark.slow
def test_the_gsm8k_recipes_take_its_rows(tmp_path, model_folder, config):
    assert f"sh {tmp_path}/fetch.sh" in invoke("init", "gsm8k", tmp_path).stdout
    row = {
        "question": "Six crates hold 200 eggs each. How many eggs?",
        "answer": "6*200 = <<6*200=1200>>1200\n#### 1,200",
    }
    for name in ("train.jsonl", "test.jsonl"):
        project.write_lines(tmp_path / name, [row])
    finished = invoke("check", tmp_path / config, "--set", f"model.name={model_folder}", "--set", "data.messages=[]")
    assert (finished.exit_code, "Six crates" in finished.stdout) == (0, True)


def test_the_quickstart_holds_out_its_phrasings_and_cities():
    (source,) = read_inputs(recipes.folder("quickstart")).sources

    def cities_and_phrasings(file):
        cities = [row["answer"].partition("(")[2][:-1] for row in file.rows]
        return {*cities, *(row["prompt"].replace(city, "") for row, city in zip(file.rows, cities, strict=True))}

    held_out = cities_and_phrasings(source.eval)
    assert not held_out & cities_and_phrasings(source.train)
    assert not any(each in message["content"] for message in source.config.data.messages for each in held_out)


def test_the_command_starts_without_heavy_imports():
    program = (
        "import sys, tidemill.cli.app, tidemill.cli.check; print({'torch', 'ray', 'transformers'} & {*sys.modules})"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"


def test_check_refuses_a_bad_file_before_it_imports_torch(tmp_path, model_folder):
    program = (
        "import atexit, sys, tidemill.cli.app as app; "
        "atexit.register(lambda: print('torch' in sys.modules)); app.main()"
    )
    arguments = [
        sys.executable,
        "-c",
        program,
        "check",
        project.make(tmp_path, model_folder),
        "--set=data.eval=none.csv",
    ]
    finished = subprocess.run(arguments, capture_output=True, text=True)
    assert finished.stdout == "False\n" and "none.csv: no such file" in finished.stderr
