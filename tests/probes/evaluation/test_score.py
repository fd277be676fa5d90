"""`probes score`, on stores and files, and the sheet to label."""

import csv
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import openpyxl
import pytest
from click.testing import CliRunner

import actcache
import probes
from actcache import UserError
from probes.cli import main
from probes.core import Target
from probes.evaluation.sheet import priorities
from tests import tiny
from tests.pages import with_threshold

ODD_IDS = ["=1+1", "-7", "@home", "+44 20", "'quoted", "007", "猫"]


@pytest.fixture(scope="module")
def probe(run):
    return probes.load(run / "sc-topk-attn-seed0.safetensors")[0]


def read_sheet(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def scores_of(table):
    return [row["score"] for row in table]


def test_a_store_and_its_file_give_the_same_table(run, model, tmp_path):
    rows = tiny.rows(9, seed=5)
    store = actcache.extract(rows, model, tmp_path / "rows", sites="attn", encoding="bf16", device="cpu")
    chosen = [each for each in probes.load(run) if each.seed == 0]
    chosen.append(replace(with_threshold(chosen[-1], 0.0, prompts_only=True), name="on-prompts"))
    stored = probes.score(chosen, tmp_path / "rows", device="cpu")
    direct = probes.score(chosen, rows, device="cpu")
    assert list(stored[0]) == ["probe", "id", "label", "score", "flagged"]
    assert [(row["probe"], row["id"], row["label"]) for row in stored] == [
        (row["probe"], row["id"], row["label"]) for row in direct
    ]
    assert scores_of(stored) == pytest.approx(scores_of(direct), abs=0.1)
    texts = {row["id"]: row["exchange_text"] for row in probes.score(chosen[0], rows, to_label=True, device="cpu")}
    assert texts == {exchange.id: exchange.plain_text for exchange in store}
    with pytest.raises(UserError, match="scored as it was extracted"):
        probes.score(chosen, store, max_tokens=4)


def test_a_file_is_rendered_with_each_probes_template_options(probe, tmp_path):
    template = tiny.CHATML.replace("{{ message.content }}", "{{ message.content }}{% if loud %} ZEBRA!{% endif %}")
    model = tiny.save_model(tmp_path / "model", template=template)
    rows = [{"messages": [{"role": "user", "content": "tea"}]}]
    loud = replace(probe, name="loud", template_options={"loud": True})
    quiet_score, loud_score = scores_of(probes.score([probe, loud], rows, model=model, device="cpu"))
    typed = [{"messages": [{"role": "user", "content": "tea ZEBRA!"}]}]
    assert [loud_score] == pytest.approx(scores_of(probes.score(probe, typed, model=model, device="cpu")), abs=1e-4)
    assert abs(loud_score - quiet_score) > 0.01


def test_the_sheet_starts_with_the_rows_nearest_the_threshold(probe, stores):
    store = stores["val"]
    scores = dict(zip(store.ids, scores_of(probes.score(probe, store, device="cpu")), strict=True))
    threshold = float(np.quantile(list(scores.values()), 0.7))
    sheet = probes.score(with_threshold(probe, threshold), store, to_label=True, device="cpu")
    assert [row["id"] for row in sheet] == sorted(scores, key=lambda id: abs(scores[id] - threshold))
    assert list(sheet[0]) == ["id", "priority", "flagged", "label", "exchange_text", "language", "score", "as_written"]
    assert all(row["flagged"] == (scores[row["id"]] > threshold) for row in sheet)


def test_disagreement_raises_the_priority_within_a_target_only(probe):
    scores = np.array([[5, 5, -5, 0.1], [-5, 5, -5, 0.1]])
    split, flagged, passed, near = priorities([probe, probe], scores)
    assert split > flagged == passed and near > flagged
    other = replace(probe, target=Target(category="dogs"))
    split, flagged, _, near = priorities([probe, other], scores)
    assert split == flagged < near


def saved_by_excel(path, rows):
    """Every field as Excel would keep it: it reads numbers and booleans, and writes Windows line ends."""
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        for row in rows:
            booleans = {name: cell.upper() for name, cell in row.items() if cell.lower() in ("true", "false")}
            writer.writerow(row | booleans | {"score": f"{float(row['score']):.3f}".replace(".", ",")})


def saved_as_workbook(path, rows):
    book = openpyxl.Workbook()
    book.active.append(list(rows[0]))
    for row in rows:
        numbers = {name: int(row[name]) for name in ("safe", "turns") if row[name]}
        book.active.append([None if cell == "" else cell for cell in (row | numbers).values()])
    book.save(path)


@pytest.mark.parametrize(("name", "save"), [("edited.csv", saved_by_excel), ("edited.xlsx", saved_as_workbook)])
def test_the_sheet_goes_back_into_relabel(run, model, tmp_path, name, save):
    rows = [
        {"id": id, "text": f'-{number} "tea", 猫\nZEBRA', "safe": [0, 1, None][number % 3]}
        | {"note": "=SUM(A1)", "tags": ["a", "é"], "turns": number, "checked": number > 2}
        for number, id in enumerate(ODD_IDS)
    ]
    location = tmp_path / "pool.zarr"
    inverted = actcache.DataOptions(label_column="safe", positive=("0",))
    before = actcache.extract(rows, model, location, sites="attn", device="cpu", data_options=inverted)
    columns = {name: before.column(name) for name in ("note", "tags", "turns", "checked")}
    command = ["score", str(run / "swim-attn-seed0.safetensors"), str(location), "--to-label", "--device", "cpu"]
    assert "7 rows to label" in CliRunner().invoke(main, [*command, "--out", str(tmp_path / "sheet.csv")]).output

    sheet = read_sheet(tmp_path / "sheet.csv")
    assert not any(cell.startswith(("=", "@", "+")) for row in sheet for cell in row.values())
    assert json.loads(sheet[0]["tags"]) == ["a", "é"]
    actcache.relabel(location, tmp_path / "sheet.csv")
    assert actcache.open(location).labels.tolist() == [1, 0, -1, 1, 0, -1, 1]

    save(tmp_path / name, [row | {"safe": str(1 - int(row["turns"]) % 2)} for row in sheet])
    actcache.relabel(location, tmp_path / name)
    after = actcache.open(location)
    assert after.ids == ODD_IDS and after.labels.tolist() == [0, 1, 0, 1, 0, 1, 0]
    assert {name: after.column(name) for name in columns} == columns
    assert not {"priority", "flagged", "score", "exchange_text", "as_written"} & set(after.column_names)


def test_stores_are_evaluated_scored_and_explained_without_a_model_library():
    modules = "probes.evaluation.evaluate, probes.evaluation.score, probes.evaluation.explain"
    code = f"import sys, {modules}; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("column", ["flagged", "score"])
def test_a_label_column_with_one_of_the_sheets_own_names_can_be_corrected(probe, model, tmp_path, column):
    rows = [{"id": f"r{number}", "text": f"tea {number}", column: ["low", "high"][number % 2]} for number in range(4)]
    options = actcache.DataOptions(label_column=column, positive="high")
    store = actcache.extract(rows, model, tmp_path / "pool", sites="attn", device="cpu", data_options=options)
    sheet = probes.score(probe, store, to_label=True, device="cpu")
    corrected = [row | {"label": 1 - row["label"]} for row in sheet]
    assert actcache.relabel(tmp_path / "pool", corrected).labels.tolist() == [1, 0, 1, 0]


def test_csv_is_not_written_under_a_workbooks_name(probe, stores, tmp_path):
    with pytest.raises(UserError, match=r"ends in \.csv"):
        probes.score(probe, stores["val"], tmp_path / "sheet.xlsx", to_label=True)
