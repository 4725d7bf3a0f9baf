import pytest

from tests import project
from tidemill.run.folder.manifest import describe
from tidemill.run.inputs.read import read_inputs

# What the last release stored for the first file below.
STORED = "0f4d09c7298432c2626940804079612c4d5a4997504620969195db2419a81ae4"


@pytest.mark.parametrize(("answer", "is_same"), [('"007 "', True), ('"008 "', False)])
def test_a_file_whose_values_are_now_read_differently_keeps_its_stored_digest(tmp_path, model_folder, answer, is_same):
    config = project.make(tmp_path, model_folder)
    (tmp_path / "a.csv").write_text(f"prompt,answer\nWho?,{answer}\n")
    inputs = read_inputs(config, [f"data.train={tmp_path / 'a.csv'}"])
    assert describe(inputs)["data_sha256"]["train"] != STORED
    assert (describe(inputs, {"train": STORED})["data_sha256"]["train"] == STORED) is is_same
    assert any("now read as they were written" in each for each in inputs.files[0].warnings) is is_same
