import base64
import io
import json
import shutil
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score, confusion_matrix, precision_score, recall_score

import vpet_fast
from conftest import write_classes
from finished_runs import CLASSES, sweep, write_photos
from vpet_cli.sweep import _outcome
from vpet_fast.runs import metrics, report, results
from vpet_fast.runs.report import pictures
from vpet_fast.runs.scorecard import Scorecard


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()
        self.handle_endtag, self.handle_data = self.tree.end, self.tree.data

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))
        if tag in ("meta", "link", "img"):
            self.tree.end(tag)


def parse(text):
    parser = Parser()
    parser.feed(text)
    return parser.tree.close()


def page_of(run):
    return parse((run.folder / "report.html").read_text("utf-8"))


def part(page, name):
    return page.find(f".//*[@id='{name}']")


def cells(table):
    return [["".join(cell.itertext()) for cell in row] for row in table.findall("tr")]


def answers(page):
    return [bold.text for bold in part(page, "verdict").iter("b")]


def picture(uri):
    return Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2])))


@pytest.fixture(scope="module")
def options(tmp_path_factory, tiny_settings):
    return tiny_settings | {"cache": tmp_path_factory.mktemp("cache")}


@pytest.fixture(scope="module")
def run(options, tmp_path_factory):
    photos = write_photos(tmp_path_factory.mktemp("photos") / '"><script>')
    return sweep(photos, tmp_path_factory.mktemp("run"), **options)


def test_the_page_runs_nothing_and_fetches_nothing(run):
    page = page_of(run)
    assert page.find(".//script") is None and page.find(".//h1").text == '"><script>'
    attributes = [item for element in page.iter() for item in element.items()]
    assert all(value.startswith("data:") for name, value in attributes if name in ("src", "href"))
    assert not any(name.startswith("on") for name, _ in attributes)
    assert "url(" not in page.find(".//style").text


def test_the_page_and_the_results_name_images_relative_to_the_data_set(run, tmp_path_factory):
    typed = {"repeat", "settings", "out", "student", "weights", "trials"}  # they hold the user's arguments
    found = json.dumps({key: value for key, value in run.results.items() if key not in typed})
    assert str(tmp_path_factory.getbasetemp()) not in found + (run.folder / "report.html").read_text("utf-8")
    assert sorted(image["path"] for image in run.results["skipped"]) == [
        f"unlabeled/broken{i}.jpg" for i in range(4)
    ]


def test_the_tables_agree_with_scikit_learn(run):
    page, truth, given = page_of(run), run.outcome.builder.data.test_labels, run.logits("test").argmax(1)
    matrix = [[int(cell or 0) for cell in row[1:]] for row in cells(part(page, "confusion"))]
    assert matrix == confusion_matrix(truth, given).tolist()
    rows = {row[0]: row[1:] for row in cells(part(page, "classes"))}
    recall = recall_score(truth, given, average=None)
    precision = precision_score(truth, given, average=None, zero_division=np.nan)
    for c, name in enumerate(CLASSES):
        shares = [f"{share:.1%}".replace("nan%", "\N{EN DASH}") for share in (recall[c], precision[c])]
        assert rows[name] == ["2", "5", str((given == c).sum()), *shares]
    accuracies = {row[0]: row[1] for row in cells(part(page, "accuracy"))}
    assert accuracies == {name: f"{value:.1f}%" for name, value in run.results["accuracy"].items()}
    assert answers(page)[0] == f"The model is right on {(given == truth).mean():.1%} of 15 test images."


def test_a_right_model_of_uneven_classes_has_not_collapsed(options, tmp_path):
    for split, counts in {"labeled": (3, 3), "unlabeled": (57, 3), "test": (38, 2)}.items():
        write_classes(tmp_path / "data" / split, ("good", "bad"), counts[0], seed=len(split))
        for extra in range(counts[1], counts[0]):
            (tmp_path / "data" / split / "bad" / f"{extra}.png").unlink()
    run = sweep(tmp_path / "data", tmp_path / "run", method="labeled-only", **options)
    truth, given = run.outcome.builder.data.test_labels, run.logits("test").argmax(1)
    assert metrics.is_concentrated(np.bincount(run.logits("validation").argmax(1)))
    assert not run.results["collapsed"] and run.results["majority_share"] == 95
    balanced = run.results["balanced_accuracy"]["labeled-only"]
    assert balanced == pytest.approx(100 * balanced_accuracy_score(truth, given), abs=1e-3) and balanced > 90


def test_every_trial_has_a_curve_and_the_ranks_that_selected_it(run):
    page = page_of(run)
    rows = [row for table in page.findall(".//table[@class='trials']") for row in cells(table)]
    assert len(page.findall(".//polyline")) == len(run.results["trials"])
    grids = Counter((trial["role"], trial["backbone"], trial["peft"]) for trial in run.results["trials"])
    assert len(rows) == sum(count for count in grids.values() if count > 1) > 0  # a lone trial has no table
    for row in rows:
        assert np.mean([int(rank) for rank in row[4:11]]) == pytest.approx(float(row[11]), abs=0.006)


def test_thumbnails_show_their_files_unsquashed_with_the_models_answers(options, tmp_path):
    photos = write_photos(tmp_path / "photos")
    for i, file in enumerate(photos.glob("**/*.png")):
        Image.open(file).resize((800, 200) if i % 2 else (30, 90)).save(file, compress_level=1)
    mislabelled = shutil.move(photos / "test/café/0.png", photos / "test/<script>/wrong.png")
    run = sweep(photos, tmp_path / "run", **options | {"method": "labeled-only"})
    page, classifier = page_of(run), vpet_fast.load(run.folder)
    for figure in page.findall(".//figure[@title]"):
        shown, original = picture(figure.find("img").get("src")), Image.open(photos / figure.get("title"))
        assert shown.size == {(800, 200): (400, 100), (30, 90): (30, 90)}[original.size]
        gray = (np.ravel(image.resize(shown.size).convert("L")) for image in (shown, original))
        assert np.corrcoef(*gray)[0, 1] > 0.97
        if (answer := figure.find(".//bdi[@class='answer']")) is not None:
            assert answer.text == classifier.predict(original).label

    def paths(name):
        return [photos / figure.get("title") for figure in part(page, name).iter("figure")]

    assert sorted(paths("labeled")) == sorted(photos.glob("labeled/*/*"))
    wrong = {Path(p.path) for p in classifier.predict(photos / "test") if p.label != Path(p.path).parent.name}
    assert set(paths("wrong")) == wrong and mislabelled in wrong
    everyone = sorted(
        p.confidence
        for p in classifier.predict([*photos.glob("unlabeled/*/*"), photos / "unlabeled/copy.png"])
    )
    least = [prediction.confidence for prediction in classifier.predict(paths("least"))]
    np.testing.assert_allclose(least, everyone[:10], atol=1e-5)

    shutil.rmtree(photos / "labeled")  # as if during training
    assert (
        part(parse(report.render(run.results, run.outcome, run.context, None)), "labeled").find(".//img")
        is None
    )


@pytest.mark.parametrize("method", ["v-pet", "fixmatch", "labeled-only"])
def test_without_test_labels_no_accuracy_is_shown(options, tmp_path, method):
    photos = write_photos(tmp_path / "my photos", test=False)
    run = sweep(photos, tmp_path / "run", method=method, **options)
    page, terminal = page_of(run), _outcome(run.results)
    assert part(page, "accuracy") is None and part(page, "confusion") is None
    assert answers(page)[0] == "Accuracy is unknown." and answers(page)[0] in terminal
    assert ("not trained on" if method == "labeled-only" else "is unknown") in answers(page)[1]
    assert f"vpet-fast suggest '{photos}' --random --count 50" in terminal
    assert "vpet-fast suggest 'my photos' --random --count 50" in part(page, "steps").find(".//pre").text
    predicted = run.logits("validation").argmax(1)
    mix = {name: f"{100 * (predicted == c).mean():.1f}" for c, name in enumerate(CLASSES)}
    assert {row[0]: row[3][:-1] for row in cells(part(page, "classes"))} == mix
    assert dict(line.split() for line in terminal.splitlines()[1:4]) == mix
    assert (part(page, "agreement") is not None) == (method == "v-pet")
    assert len(part(page, "skipped")) == 4


def test_diverged_trials_are_shown_as_such(options, tmp_path):
    teachers = options["teachers"] | {"lr": [1e-2, 1e30]}
    run = sweep(write_photos(tmp_path), tmp_path / "run", **options | {"teachers": teachers, "method": "st"})
    diverged = sum(None in trial["scores"].values() for trial in run.results["trials"])
    assert [cell.text for cell in page_of(run).iter("td")].count("diverged") == diverged > 0
    assert not any("nan" in line.get("points") for line in page_of(run).iter("polyline"))


@pytest.mark.parametrize(("collapsed", "verdict"), [("final", "did harm"), ("baseline", "helped")])
def test_a_collapsed_model_is_called_out(run, monkeypatch, collapsed, verdict):
    def outputs(job, context):
        count = len(logits(job, context))
        labels = truth if count == len(truth) else np.arange(count) % 3
        return np.eye(3)[labels * ((job.model is run.outcome.final.winner) != (collapsed == "final"))]

    logits, truth = vpet_fast.jobs.Outputs.logits, run.outcome.builder.data.test_labels
    monkeypatch.setattr(vpet_fast.jobs.Outputs, "logits", outputs)
    summary = run.results | results.summarise(run.outcome, run.context)
    page = parse(report.render(summary, run.outcome, run.context, None))
    assert ("collapsed" in answers(page)[0]) == (collapsed == "final")
    assert answers(page)[-1] == f"The unlabelled images {verdict}."
    assert summary["collapsed"] == ("collapsed" in _outcome(summary)) == (collapsed == "final")


@pytest.mark.parametrize(
    ("counts", "warned"), [([95, 5], True), ([70, 30], False), ([9] * 4 + [0] * 6, True), ([9, 4] * 5, False)]
)
def test_concentrated_means_one_class_or_few(counts, warned):
    assert metrics.is_concentrated(np.array(counts)) == warned


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(1, 3000), st.integers(0, 3000))
def test_mcnemar_is_scipys_binomial_test(fixed, broken):
    found = metrics.mcnemar(fixed, broken)
    assert found == pytest.approx(binomtest(fixed, fixed + broken).pvalue, abs=1e-9)


@pytest.mark.parametrize(("classes", "share"), [(397, 1), (3000, 3)])
def test_the_heat_map_has_a_pixel_a_cell_up_to_its_limit(classes, share):
    rng = np.random.default_rng(0)
    truth = np.arange(classes).repeat(4)
    given = np.where(rng.random(len(truth)) < 0.7, truth, rng.integers(classes, size=len(truth)))
    image = picture(pictures.heat_map(Scorecard([""] * classes, truth, given, np.ones(len(truth)))))
    expected = confusion_matrix(truth // share, given // share, normalize="true")
    np.testing.assert_allclose((np.asarray(image) / 255) ** 2, expected, atol=0.005)
