"""`benchmark` and `analyze` on tiny backbones, against single sweeps and SciPy."""

import csv
import itertools
import json
import shutil
import socket
import statistics
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from scipy import special, stats

import vpet_fast
from vpet_cli.main import main
from vpet_fast import VPetError, recipes
from vpet_fast.cache import Cache
from vpet_fast.data import BENCHMARK, open_dataset
from vpet_fast.jobs import JobContext
from vpet_fast.paper.confidence import most_confident
from vpet_fast.paper.scaling import subsets
from vpet_fast.recipes import create_builder
from vpet_fast.runs import driver

SEEDS, SHOTS, METHODS = (0, 1), (2, 3), ("labeled-only", "fixmatch", "pet", "v-pet")
GRID = {"shots": SHOTS, "seeds": SEEDS, "method": METHODS, "peft": "full,lora"}


class Lab:
    """Runs commands on digits, which tiny models learn only in part, over one cache."""

    def __init__(self, settings, factory):
        brief = settings["students"] | {"epochs": 1, "full_epochs": 1}
        self.settings = settings | {"students": brief, "ssl": brief}
        self.backbones, self.factory, self.cache = settings["backbones"], factory, factory.mktemp("cache")
        self.labels = [Path(name).name for name in self.backbones]

    def __call__(self, command, dataset="digits", **options):
        place = {"cache": self.cache, "out": self.factory.mktemp("out"), "max_pool": 40, "progress": False}
        return getattr(vpet_fast, command)(dataset, **self.settings | place | options)

    def sweep(self, method, **options):
        """Its accuracy; every model that it needs must have been trained before."""
        trained = set(self.cache.glob("entries/trained/*.h5"))
        result = self("sweep", method=method, **{"shots": 2} | options)
        assert trained and set(self.cache.glob("entries/trained/*.h5")) == trained
        return result["accuracy"][method]


@pytest.fixture(scope="module")
def lab(tiny_settings, tmp_path_factory):
    return Lab(tiny_settings, tmp_path_factory)


@pytest.fixture(scope="module")
def benchmark(lab):
    return lab("benchmark", **GRID)


@pytest.fixture(scope="module")
def accuracy(lab, benchmark):
    """[backbones, (full, lora), methods, shots, seeds]"""
    keys = ("backbone", "peft", "method", "shots", "seed")
    found = {tuple(run[key] for key in keys): run["accuracy"] for run in benchmark["runs"]}
    cells = itertools.product(lab.backbones, ("full", "lora"), METHODS, SHOTS, SEEDS)
    values = np.array([found[cell] for cell in cells]).reshape(2, 2, len(METHODS), 2, 2)
    assert len(np.unique(values)) > 20  # so that a mix-up shows
    return values


def cells(result, table, part="mean"):
    return {tuple(row["labels"]): [c[part] for c in row["cells"]] for row in result["tables"][table]["rows"]}


def matrix(result, table, part="mean"):
    return np.array([*cells(result, table, part).values()], float)


def close(expected):
    return pytest.approx(np.asarray(expected), abs=1e-3)


@pytest.mark.parametrize("cell", [(1, 0, 3, 1, 1), (0, 0, 2, 0, 1), (1, 1, 1, 1, 0)])
def test_a_cell_is_the_sweep_of_its_student(lab, accuracy, cell):
    b, p, m, n, s = cell
    student = f"{lab.backbones[b]}:{('full', 'lora')[p]}"
    assert lab.sweep(METHODS[m], student=student, shots=SHOTS[n], seed=SEEDS[s]) == accuracy[cell]


def test_tables_3_7_and_8(lab, benchmark, accuracy):
    columns = np.concatenate([accuracy, accuracy.mean(3, keepdims=True)], 3)
    assert [*cells(benchmark, "table-7")] == [*itertools.product(lab.labels, ("full", "lora"), METHODS)]
    assert benchmark["tables"]["table-7"]["columns"] == ["digits 2-shot", "digits 3-shot", "Average"]
    assert matrix(benchmark, "table-7") == close(columns.mean(4).reshape(-1, 3))
    assert matrix(benchmark, "table-7", "sd") == close(columns.std(4, ddof=1).reshape(-1, 3))
    assert matrix(benchmark, "table-3") == close(columns[:, 1].mean(3).reshape(-1, 3))
    gain = cells(benchmark, "table-8")[lab.labels[1], "fixmatch", "PEFT - full"]
    assert gain == close((accuracy[1, 1, 1] - accuracy[1, 0, 1]).mean(1))
    assert np.isnan(matrix(benchmark, "table-7", "paper")).all()


def test_tables_1_and_9(lab, benchmark):
    result = lab("benchmark", tables="1,9", shots=2)
    nine = cells(result, "table-9")
    assert [*nine] == [*itertools.product(lab.labels, ("linear", "mlp-96", "mlp-768", "lora"))]
    assert cells(result, "table-1") == {key: row for key, row in nine.items() if key[1] == "linear"}
    for peft in ("linear", "mlp-768"):
        assert nine[lab.labels[1], peft] == close(
            [lab.sweep("labeled-only", student=f"{lab.backbones[1]}:{peft}")]
        )


def test_table_10_starts_from_the_labelled_only_model_of_one_rank(lab):
    one_rank = lab.settings["teachers"]
    result = lab(
        "benchmark", tables=10, shots=2, backbones=lab.backbones[0], teachers=one_rank | {"rank": [2, 4]}
    )
    student = f"{lab.backbones[0]}:lora"
    expected = [
        lab.sweep(method, student=student, warm_start=warm)
        for method, warm in (("labeled-only", False), ("softmatch", False), ("softmatch", True))
    ]
    assert matrix(result, "table-10")[:, 0] == close(expected)
    assert len(set(expected)) == 3


def test_the_folder(benchmark, accuracy):
    folder = Path(benchmark["out"])
    assert json.loads((folder / "results.json").read_bytes()) == benchmark
    assert {(run["preset"], "digits" in run["source"]) for run in benchmark["runs"]} == {("paper", True)}
    for name, suffix in itertools.product((1, 3, 7, 8, 9), ("md", "csv", "tex")):
        text = (folder / f"table-{name}.{suffix}").read_text("utf-8")
        assert "paper, with changes to image" in text and "scikit-learn's digits" in text
    with (folder / "table-3.csv").open(encoding="utf-8") as file:
        last = list(csv.DictReader(file))[-1]
    values = accuracy[1, 1, -1, 1].tolist()
    found = [float(last[f"digits 3-shot{part}"]) for part in ("", " sd")]
    assert found == close([statistics.mean(values), statistics.stdev(values)])


def test_a_subset_computes_nothing_and_opens_its_data_once(lab, accuracy, monkeypatch):
    opened = []
    monkeypatch.setattr(driver, "open_dataset", lambda *a, **k: opened.append(a) or open_dataset(*a, **k))
    part = {"backbones": lab.backbones[1], "teacher_backbones": lab.backbones, "peft": "full"}
    result = lab("benchmark", shots=3, seeds=1, method="pet,v-pet", **part)
    assert matrix(result, "table-7")[:, 0] == close(accuracy[1, 0, 2:, 1, 1])
    assert (result["jobs"]["computed"], len(opened)) == (0, 1)
    assert [*result["tables"]] == ["table-7", "table-1"]
    assert "Left out: table 8 needs full and another PEFT method." in result["notes"]
    with pytest.raises(VPetError, match="table 8 needs full"):
        lab("benchmark", tables="7,8", peft="lora")


def test_other_results_are_never_replaced(lab, benchmark, tmp_path):
    options = {"shots": 2, "tables": 1, "out": tmp_path}
    lab("benchmark", **options)
    lab("benchmark", **options)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for change in ({"seeds": 1}, {"tables": 9}, {"backbones": lab.backbones[0]}, {"max_pool": 41}):
        with pytest.raises(VPetError, match="holds a different run"):
            lab("benchmark", **options | change)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    (tmp_path / "results.json").unlink()
    with pytest.raises(VPetError, match="may be of a different run"):
        lab("benchmark", **options)


def test_diverged_cells_lose_nothing_else(lab, accuracy):
    wild = {name: lab.settings[name] | {"lr": 1e30} for name in ("teachers", "ssl")}
    options = GRID | wild | {"shots": 2, "seeds": 0, "backbones": lab.backbones[0]}
    result = lab("benchmark", **options)
    texts = {key[1:]: row[0] for key, row in cells(result, "table-7", "text").items()}
    assert {key for key, text in texts.items() if text != "diverged"} == {("full", m) for m in METHODS[:2]}
    assert matrix(result, "table-7")[:2, 0] == close(accuracy[0, 0, :2, 0, 0])
    assert sum("has no result" in note for note in result["notes"]) == 6
    analysis = lab("analyze", rules="mean-labels", **options)
    assert matrix(analysis, "figure-6", "diverged")[:, 0].tolist() == [1, 1]
    assert [row[0] for row in cells(analysis, "figure-4", "runs").values()] == [1, 0]
    assert cells(analysis, "figure-5")["v-pet",][-1] == len(METHODS)


def test_a_diverged_teacher_casts_no_vote_and_is_named(lab, accuracy):
    wild = {"teachers": lab.settings["teachers"] | {"full_lr": 1e30}, "teacher_peft": "adaptformer,lora,full"}
    rows = {"backbones": lab.backbones[0], "peft": "lora", "method": "pet"}
    result = lab("benchmark", tables=3, shots=2, **rows, **wild)
    assert matrix(result, "table-3")[0, 0] == close(accuracy[0, 1, 2, 0, 0])
    assert [name.rpartition(":")[2] for name in result["runs"][0]["teachers"]] == ["adaptformer", "lora"]
    assert result["tables"]["table-3"]["notes"][-1].endswith(":full diverged, so it casts no vote.")


def test_folders(lab, class_folders, tmp_path):
    folder = shutil.copytree(class_folders, tmp_path / "a,b_c")
    options = {"shots": 2, "tables": 1, "backbones": lab.backbones[0]}
    assert lab("benchmark", folder, **options)["tables"]["table-1"]["columns"] == ["a,b_c 2-shot"]
    result = lab("benchmark", folder, **options)
    for path in Path(result["out"]).glob("table-*"):
        assert str(tmp_path.parent) not in path.read_text("utf-8"), path
    data = open_dataset(folder, shots=2, cache_dir=tmp_path)
    rows = [
        f"{path},{'ab'[i % 2] if i < 4 else ''}".rpartition(",") for i, path in enumerate(data.pool.names)
    ]
    (table := tmp_path / "untested.csv").write_text(
        "path,label\n" + "\n".join(f'"{p}",{y}' for p, _, y in rows)
    )
    with pytest.raises(VPetError, match=r"untested\.csv has no test labels"):
        lab("benchmark", table)
    assert matrix(lab("analyze", table, analyses="entropy", peft="lora"), "figure-4").shape == (2, 1)


def test_the_whole_plan_needs_no_network(monkeypatch, tmp_path):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a dry run went to the network"))
    monkeypatch.chdir(tmp_path)
    plan = json.loads(CliRunner().invoke(main, ["benchmark", "--dry-run", "--json"]).stdout)
    assert [(s["dataset"], s["shots"]) for s in plan["settings"]] == [
        (name, shots) for name, known in BENCHMARK.items() for shots in known.shots
    ]
    trial, probe = 3, 2  # jobs: training, scores and, unless it is a probe, a pass over the validation images
    trials = 24 + 24 + 12 + 3 * 7 * 3  # LoRA, AdaptFormer, full; students x methods x rates
    backbone = trial * trials + 3 * probe + 3 * 8 + 3 + 1  # tests, outputs on the pool, labelled features
    setting = 2 * backbone + (6 + 2 + 1) + 1  # the targets of st, pet and v-pet; labelled pixels
    dataset = 2 * setting + 2 * 2 * 3 * probe + 2 * 2 + 3  # Table 9's MLPs; other features and pixels
    assert plan["jobs"]["to_compute"] == 6 * dataset
    assert plan["preset"] == "paper" and plan["estimated_seconds"] > 0
    assert not (tmp_path / "runs").exists()


def test_the_commands(lab, accuracy, tmp_path):
    lines = [f"{k} = {json.dumps(v)}" for k, v in lab.settings.items() if not isinstance(v, dict)]
    for name in ("teachers", "students", "ssl"):
        lines += [f"{name}.{k} = {json.dumps(v)}" for k, v in lab.settings[name].items()]
    (tmp_path / "tiny.toml").write_text("\n".join(lines))
    common = "--dataset digits --shots 2 --shots 3 --max-pool 40 --method pet,v-pet --peft lora"
    common += f" --cache {lab.cache}"
    common += f" --config {tmp_path / 'tiny.toml'} --backbones {lab.backbones[1]} --out {tmp_path}/"
    result = CliRunner().invoke(main, f"benchmark {common}a".split())
    row = next(line for line in result.stdout.splitlines() if " v-pet " in line).split()
    assert [float(x) for x in row[3:5]] == pytest.approx(accuracy[1, 1, 3, :, 0], abs=0.051)
    assert "0 jobs computed" in result.stdout
    result = CliRunner().invoke(main, f"analyze ranks --json {common}b".split())
    assert [*json.loads(result.stdout)["tables"]] == ["figure-5", "figure-1-right"]
    result = CliRunner().invoke(main, ["analyze", "entropi"])
    assert result.exit_code == 1 and "did you mean 'entropy'" in result.stderr


def test_figures_3_and_5(lab, accuracy):
    result = lab("analyze", analyses="full-vs-peft,ranks", **GRID)
    assert result["jobs"]["computed"] == 0
    full, lora = accuracy.mean((3, 4)).transpose(1, 0, 2).reshape(2, -1)
    assert matrix(result, "figure-3") == close(np.stack([full, lora, lora - full], 1))
    ranks = stats.rankdata(-accuracy.mean((0, 1)).round(2), "min", axis=0).reshape(len(METHODS), -1)
    for method, own in zip(METHODS, ranks.astype(int), strict=True):
        counts = np.bincount(own, minlength=5)[1:] / len(SEEDS)
        assert cells(result, "figure-5")[method,] == close([*counts, own.mean()])
    assert matrix(result, "figure-1-right")[:, 0] == close(accuracy.mean((0, 1, 3, 4))[[0, 2, 3]])
    for name in result["tables"]:
        with Image.open(Path(result["out"], f"{name}.png")) as image:
            assert np.asarray(image.convert("L")).std() > 20


def test_the_validators_distances(lab):
    rates, student = [3e-2, 3e-3, 1e-4], {"student": f"{lab.backbones[0]}:lora"}

    def grid(lr):
        return {"teachers": lab.settings["teachers"] | {"lr": lr}}

    rows = {"backbones": lab.backbones[0], "peft": "lora", "method": "labeled-only"}
    result = lab("analyze", analyses="validators", shots=2, seeds=SEEDS, **rows, **grid(rates))
    lost = []
    for seed in SEEDS:
        alone = np.array([lab.sweep("labeled-only", seed=seed, **student, **grid(lr)) for lr in rates])
        trials = lab("sweep", method="labeled-only", shots=2, seed=seed, **student, **grid(rates))["trials"]
        scores = np.array([[*trial["scores"].values()] for trial in trials if trial["peft"] == "lora"])
        ours = stats.rankdata(-scores, "min", axis=0).mean(1).argmin()
        lost.append(alone.max() - np.array([*alone[scores.argmax(0)], alone.mean(), alone[ours]]))
    assert len(np.unique(lost)) > 3
    assert [name for (name,) in cells(result, "table-4")] == [*trials[0]["scores"], "random", "mean-rank"]
    assert matrix(result, "table-4")[:, 0] == close(np.mean(lost, 0))
    assert matrix(result, "table-4", "sd")[:, 0] == close(np.std(lost, 0, ddof=1))
    best, *chosen = matrix(result, "table-12")[:, 0]
    assert best - np.array(chosen) == close(np.mean(lost, 0))


def test_overlap_and_entropy(lab, benchmark):
    result = lab("analyze", analyses=["overlap", "entropy"], shots=2)
    data = open_dataset("digits", shots=2, max_pool=40, cache_dir=lab.cache)
    builder, context = (
        create_builder(data, recipes.resolve(**lab.settings), "fp32"),
        JobContext(Cache(lab.cache)),
    )
    probabilities = []
    for run in result["runs"]:
        (model,) = (
            t for t in builder.teachers((run["backbone"], run["peft"])) if t.digest == run["selected"]["key"]
        )
        probabilities.append(special.softmax(builder.outputs(model, "pool").logits(context).astype(float), 1))
    assert matrix(result, "figure-4")[:, 0] == close(stats.entropy(probabilities, axis=2).mean(1))
    tops = [set(np.argsort(-p.max(1))[:8]) for p in probabilities]
    assert matrix(result, "overlap") == close([[100 * len(a & b) / 8 for b in tops] for a in tops])
    regions = cells(result, "figure-1-left")
    for (_, *members), (share,) in regions.items():
        sets = (
            top if member == "yes" else set(range(40)) - top
            for top, member in zip(tops, members, strict=True)
        )
        assert share == close(100 * len(set.intersection(*sets)) / 40)
    assert sum(share for (share,) in regions.values()) == close(100 * len(set.union(*tops)) / 40)


def test_confidence_is_ranked_where_softmax_saturates():
    margins = np.array([900, 50, 3, 1000, 60, 800, 950, 0, 70, 40], np.float32)
    logits = np.stack([margins, 0 * margins, 0 * margins - 5], 1)
    assert np.flatnonzero(most_confident(logits)).tolist() == [3, 6]


@pytest.mark.parametrize(("size", "count"), [(1, 5), (3, 5), (6, 1)])
def test_five_different_subsets(size, count):
    drawn = subsets("abcdef", size, 0)
    assert len({frozenset(subset) for subset in drawn}) == count and {len({*s}) for s in drawn} == {size}
    assert drawn == subsets("abcdef", size, 0) and (count == 1 or drawn != subsets("abcdef", size, 1))


def test_ensemble_size(lab, benchmark):
    rules, (first, second) = ["mean-labels", "mean-probs"], lab.backbones
    result = lab("analyze", analyses="ensemble", shots=2, peft="lora,adaptformer", rules=rules)

    def taught(backbones, peft, rule="mean-labels"):
        return lab.sweep("v-pet", backbones=backbones, peft=peft, ensemble=rule, student=f"{first}:lora")

    pair = [taught(backbones, "lora") for backbones in ([first], [second], [first, second])]
    assert matrix(result, "table-11")[:, 0] == close(pair)
    curves = {key[1:]: row for key, row in cells(result, "figure-6").items()}
    assert [curves["backbones", size][0] for size in "12"] == close([np.mean(pair[:2]), pair[2]])
    assert curves["PEFT methods", "2"] == close([taught([first], "lora,adaptformer", rule) for rule in rules])
    assert len({*pair, *curves["PEFT methods", "2"]}) > 2
