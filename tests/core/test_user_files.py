import json
import pickle
import shutil
import subprocess
import sys

import pytest

from tidemill import TidemillError
from tidemill.core import user_files
from tidemill.core.user_code import load_object
from tidemill.core.user_files import collect

ON_A_NODE = """
import pathlib, pickle, sys
from tidemill.core.user_code import load_object
from tidemill.core.user_files import install
folders, reference = pickle.load(sys.stdin.buffer)
install(folders, pathlib.Path(sys.argv[1]))
print(*load_object(reference)())
"""
FILES = {
    "shipped_reward.py": """
import pathlib
from shipped_loose.names import NAME

def score():
    from shipped_package.deep import VALUE
    return NAME, VALUE, (pathlib.Path(__file__).parent / "data/words.txt").read_text(), __file__
""",
    "shipped_loose/names.py": "NAME = 'loose'",
    "shipped_package/__init__.py": "",
    "shipped_package/deep/__init__.py": "VALUE = 'lazy'",
    "data/words.txt": "data",
    "runs/old/secret.py": "",
    ".venv/lib/other.py": "",
    "train.jsonl": "",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (file := tmp_path / "my project" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "my project")
    yield tmp_path / "my project"
    for name in [name for name in sys.modules if name.startswith("shipped_")]:
        del sys.modules[name]


def on_a_node(folders, reference, scratch):
    sent = pickle.dumps((folders, reference))
    command = [sys.executable, "-c", ON_A_NODE, scratch]
    return subprocess.run(command, input=sent, stdout=subprocess.PIPE, check=True).stdout.decode().strip()


@pytest.mark.parametrize("form", ["file", "module", "function"])
def test_code_runs_on_a_node_that_lacks_its_folder(folder, tmp_path, form):
    reference = f"{folder}/shipped_reward.py:score" if form == "file" else "shipped_reward:score"
    function = load_object(reference)
    folders = collect([function if form == "function" else reference, None, "exact_match", json.dumps], ["data"])
    assert [set(each.files) for each in folders] == [set(list(FILES)[:5])]

    assert on_a_node(folders, reference, tmp_path / "unused") == f"loose lazy data {folder}/shipped_reward.py"
    assert not (tmp_path / "unused").exists()
    shutil.rmtree(folder)
    assert on_a_node(folders, reference, tmp_path / "copy") == f"loose lazy data {tmp_path}/copy/0/shipped_reward.py"


@pytest.mark.parametrize("name", ["shipped_reward.py", "shipped_loose/names.py"])
def test_a_file_that_was_edited_since_the_start_is_not_used(folder, tmp_path, name):
    load_object(reference := f"{folder}/shipped_reward.py:score")
    folders = collect([reference], ["data/*.txt"])
    (folder / name).write_text("raise SystemExit")
    assert on_a_node(folders, reference, tmp_path / "copy").startswith("loose lazy data")


def test_a_module_from_above_the_folder_does_not_travel(folder, tmp_path, monkeypatch):
    (tmp_path / "shipped_above.py").touch()
    monkeypatch.syspath_prepend(f"{folder}/..")
    __import__("shipped_above")
    (collected,) = collect([f"{folder}/shipped_reward.py:score"], [])
    assert not [name for name in collected.files if "above" in name]


@pytest.mark.parametrize("pattern", ["missing/*", "../*", "/etc/*", "", "a**b"])
def test_a_pattern_that_is_of_no_use_is_refused(folder, pattern):
    with pytest.raises(TidemillError, match=r"cluster\.files"):
        collect([f"{folder}/shipped_reward.py:score"], [pattern])


def test_too_much_is_refused_before_it_is_read(folder):
    with (folder / "data/large.bin").open("wb") as file:
        file.truncate(user_files.MAX_BYTES + 1)
    with pytest.raises(TidemillError, match=r"over 64 MiB.*data/large\.bin"):
        collect([f"{folder}/shipped_reward.py:score"], ["data"])


def test_a_function_that_belongs_to_no_module_has_no_folder_to_ship():
    exec("def score(): pass", scope := {})
    assert collect([scope["score"]], []) == []
