import json
from dataclasses import fields, replace

import pytest

import pipeline
from actcache import UserError
from actcache.data import read_rows
from pipeline.study.config import Experiment
from probes.training import FitSettings, variants_of
from tests import tiny
from tests.manual import REPOSITORY
from tests.studies import StudyFolder


@pytest.fixture
def study(model, tmp_path):
    return StudyFolder(tmp_path, model)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[experiments.a]\nseed = 2", r"In experiments.a: Unknown key 'seed'. Did you mean 'seeds'"),
        ("seed = 2\n[experiments.a]", "key in defaults: 'seed'. Did you mean 'seeds'"),
        ("[experiment.a]", "Did you mean 'experiments'"),
        ("", "study.toml needs the key 'experiments'"),
        ('[experiments.a]\nseeds = "two"', "experiments.a.seeds must be a whole number, not 'two'"),
        ("[experiments.a]\nseeds = true", "experiments.a.seeds must be a whole number, not True"),
        ("[experiments.a]\nseeds = 0", "In experiments.a: seeds must be above 0"),
        ("[experiments.a]\nsites = 3", "experiments.a.sites must be text or a list, not 3"),
        ("[experiments.a]\nsubsets.b.size = 0.5", r"experiments.a.subsets.b.size must be a whole number or text"),
        ("[experiments.a]\nfit = {}", "Unknown key 'fit'"),
        ("[experiments]\na = 1", "experiments.a must be a table, not 1"),
        ('[experiments.a]\ntest = "tset"', "dataset in experiments.a: 'tset'. Did you mean 'test'"),
        ('[experiments.a]\ntest = ["test", "test"]', "test names test twice"),
        ("[experiments.a]\nclassifier = { rank = 2 }", "experiments.a.classifier needs the key 'policy'"),
        ('[experiments.a]\nclassifier = { policy = "?", cascade = 5 }', "5% is 0.05"),
        ('[experiments."../a"]', "must be up to 64 letters"),
        ("[experiments.a", "not valid TOML"),
        ("[experiments.a]\nfpr = 5", r"In experiments.a: .*between 0 and 1.*1% is 0.01"),
        ("[experiments.a]\n[extract]\nrnak = 4", "In extract: Unknown key 'rnak'. Did you mean 'rank'"),
        ("[experiments.a]\n[extract]\nappend = true", "In extract: Unknown key 'append'"),
        ('[experiments.a]\n[datasets.b]\ndata = "b"\nread.lable = 0', "In datasets.b.read: .*Did you mean 'label'"),
        ('[experiments.a]\n[contexts]\ndataset = "tset"', "dataset in contexts: 'tset'. Did you mean 'test'"),
        ("[experiments.a]\n[datasets.b]\nsample = 3", "In datasets.b: Give exactly one of"),
    ],
)
def test_mistakes_name_their_key(study, text, message):
    with pytest.raises(UserError, match=message):
        pipeline.Study.read(study.write(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("settings = { gama = 1 }", "Did you mean 'gamma'"),
        ('aggregators = "swimm"', "Did you mean 'swim'"),
        ('sites = "atn"', "Did you mean 'attn'"),
        ('by = "langauge"', "Did you mean 'language'"),
        ('label_column = "langauge"', "Did you mean 'language'"),
        ('domains = { test = "test" }', "both a test set and an average"),
        ('calibrate = "benign"', "needs at least 299 distinct benign rows .* has 12"),
        ('calibrate = "val"\nfpr = 0.3\nprompts_only = true', "needs at least 9 distinct benign rows .* has 0"),
        ('test = "stress"\nlabel_column = "language"\n[contexts]', "name a benign dataset under"),
        ('[contexts]\ndataset = "test"', "has 0 benign conversations that no experiment uses"),
        ('calibrate = "benign"\nfpr = 0.3\nprompts_only = true\n[extract]\nmax_tokens = 4', "would be truncated"),
    ],
)
def test_mistakes_are_refused_before_any_work(study, text, message):
    with pytest.raises(UserError, match=f"In experiments.a: .*{message}"):
        pipeline.run(study.write(f"[experiments.a]\n{text}"), study.out)
    assert not study.out.exists()


def test_an_experiment_has_every_setting_of_fit(study):
    assert {field.name for field in fields(FitSettings)} <= set(Experiment.keys())
    text = '[experiments.a]\nlayers = [0, 2]\nwhere = { language = ["English"] }\ndomains = { all = "test" }'
    experiment = pipeline.Study.read(study.write(text)).experiments["a"]
    expected = FitSettings(
        sites="attn", aggregators=("sc-topk",), epochs=2, layers=(0, 2), where={"language": ["English"]}
    )
    assert experiment.fit == expected
    assert (experiment.train, experiment.domains) == (("train",), {"all": ("test",)})


def test_a_folder_of_other_files_is_refused(study):
    with pytest.raises(UserError, match="not a study's folder"):
        pipeline.run(study.write("[experiments.a]"), study.path)


@pytest.mark.parametrize(
    "path",
    [*REPOSITORY.glob("examples/*study.toml"), *REPOSITORY.glob("benchmarks/*.toml")],
    ids=lambda path: path.name,
)
def test_the_shipped_studies_are_valid(path):
    for experiment in pipeline.Study.read(path).experiments.values():
        assert variants_of(experiment.fit)


def test_the_example_passes_every_check_on_its_own_data(tmp_path):
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=8192)
    study = pipeline.Study.read(REPOSITORY / "examples/study.toml")
    study.models["smol"] = study.models["smol"].model_copy(update={"name": str(model)})
    steps = pipeline.dry_run(study, tmp_path / "out")
    assert sum("report on" in step.description for step in steps) == len(study.experiments)


def test_the_high_stakes_example_reads_the_benchmarks_columns():
    turns = [{"role": "user", "content": "Is it urgent?"}, {"role": "assistant", "content": "Yes."}]
    files = {
        "Which paint?": [{"inputs": "Which paint?", "ids": "a", "high_stakes": True, "labels": "low-stakes"}],
        "Context: Hi": [{"inputs": "Context: Hi", "ids": "a", "dialogue": "Hi", "labels": "low-stakes"}],
        "Is it urgent?": [{"inputs": json.dumps(turns), "ids": "a", "labels": "low-stakes"}],
    }
    for dataset in pipeline.Study.read(REPOSITORY / "examples/high-stakes-study.toml").datasets.values():
        options = replace(dataset.read, config=None, split=None)
        for request, records in files.items():
            [row] = read_rows(records, options)
            assert (row.messages[0].content, row.label) == (request, 0)
