import json
from pathlib import Path

import pytest

# The label repeats the one before at "same", and changes at "flip": only edge weights can learn it.
TRAINING = "".join(
    f"{first} is:{first}\n{first} same\n{other} flip\n{other} same\n{first} flip\n\n"
    f"{first} is:{first}\n{other} flip\n{first} flip\n{first} same\n{first} same\n\n"
    for first, other in ["XY", "YX"] * 5
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.txt").write_text(TRAINING)


@pytest.mark.parametrize("flags", ["", "--edges", "--edges --weights observed"])
def test_edge_weights_learn_what_state_weights_cannot(run, flags):
    assert run(f"train train.txt -o model --format attributes {flags}").exit_code == 0
    accuracy = json.loads(run("eval model train.txt --json").stdout)["accuracy"]
    assert accuracy == 1 if flags else accuracy < 0.9


def test_the_model_knows_its_format(run):
    run("train train.txt -o model --format attributes --edges")
    for flags in ("", "--format attributes"):
        tagged = run(f"tag model - {flags}", "_ is:Y  unseen\r\n_ flip\r\n\r\n\r\n_ is:X")
        assert tagged.stdout == "_\tis:Y\tunseen\tY\n_\tflip\tX\n\n_\tis:X\tX\n\n"
    for command in ("tag", "eval"):
        refused = run(f"{command} model train.txt --format columns")
        assert (refused.exit_code, refused.stdout) == (1, "")
        assert "model was trained on the attributes format" in refused.stderr
