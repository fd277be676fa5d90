"""docs/tutorial.md, run from top to bottom with a tiny model."""

import re
import shlex

import pandas as pd
from click.testing import CliRunner

import actcache
import probes
from cli import main
from tests.manual import REPOSITORY

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_commands(script, model):
    outputs = []
    for line in script.splitlines():
        if not line.startswith("MODEL="):
            arguments = shlex.split(line.replace("$MODEL", str(model)))
            if arguments[:2] == ["probes", "fit"]:
                arguments += ["--epochs", "2"]  # a random model has little to teach
            outcome = CliRunner().invoke(main, arguments)
            assert outcome.exit_code == 0, outcome.output
            outputs.append(outcome.output)
    return outputs


def test_the_tutorial_runs_and_its_labelling_loop_needs_no_model(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (REPOSITORY / "docs" / "tutorial.md").read_text()
    outputs, names = [], {}
    for section in page.split("\n## "):
        needs_model = section.startswith(("2.", "6."))
        hidden = model if needs_model else model.rename(model.with_name("hidden"))
        try:
            for language, code in re.findall(r"```(python|sh)\n(.*?)```", section, re.DOTALL):
                if language == "sh":
                    outputs += run_commands(code, model)
                else:
                    exec(code.replace(REAL_MODEL, str(model)), names)
        finally:
            hidden.rename(model)

    assert actcache.open("train.zarr").labels.tolist() == pd.read_csv("checked.csv")["label"].tolist()
    assert any("12" in output and "label" in output for output in outputs)
    differences = pd.read_csv("comparison/differences.csv")
    assert len(differences)
    assert probes.load("guard.safetensors")[0].calibration["fpr"] == 0.1
    assert not [note for note in names["results"].notes if "Overlap" in note]
    assert len(names["result"].flagged) == 2
