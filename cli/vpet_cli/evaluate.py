"""`vpet-fast evaluate`."""

from pathlib import Path
from typing import Any

import click

from vpet_cli import options
from vpet_cli.output import echo_json, echo_text, paragraphs, table
from vpet_cli.predict import loading, open_model

MATRIX_CLASSES = 12  # with more, the commonest mistakes stand for the confusion matrix


@click.command()
@click.argument("run", type=options.PATH)
@click.argument("data", type=options.PATH)
@options.reading
@loading
@options.as_json
def evaluate(
    run: Path, data: Path, path_column: str | None, label_column: str | None, as_json: bool, **how: Any
) -> None:
    """Score a model on labelled images.

    RUN is a run folder or an exported safetensors file. DATA is a folder or a label table. If it has a test
    split, only that is scored.
    """
    from vpet_fast.runs import verdict

    model = open_model(run, how)
    scores = model.evaluate(data, path_column=path_column, label_column=label_column, progress=True)
    if as_json:
        return echo_json(scores)
    answer = [verdict.quality(scores, "images"), verdict.weakness(scores), *scores["notes"]]
    trust = [verdict.CONFIDENCE[scores["calibration"]]]
    trust[0] += f" Here it is off by {scores['calibration_error']:.2f} on average."
    if scores["unfamiliar"]:
        trust.append(f"Unfamiliar to the model: {scores['unfamiliar']:,} of {scores['images']:,} images.")
    parts = paragraphs(answer), _classes(scores), _confusion(scores), _coverage(scores), paragraphs(trust)
    echo_text("\n\n".join(filter(None, parts)))


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def _classes(scores: dict[str, Any]) -> str:
    rows = [
        (name, f"{row['images']:,}", f"{row['predicted']:,}", _share(row["precision"]), _share(row["recall"]))
        for name, row in scores["classes"].items()
        if row["images"] or row["predicted"]
    ]
    return table(("Class", "Images", "Predicted", "Precision %", "Recall %"), rows)


def _confusion(scores: dict[str, Any]) -> str:
    from vpet_fast.runs.scorecard import mistakes

    names, cells = list(scores["classes"]), scores["confusion"]
    if len(names) > MATRIX_CLASSES:
        worst = mistakes(scores)[:MATRIX_CLASSES]
        return table(("True class", "Mistaken for", "Images"), worst, left=2) if worst else ""
    rows = [
        (f"{number:>2} {true}", *(cells.get(true, {}).get(given, ".") for given in names))
        for number, true in enumerate(names, 1)
    ]
    return table(("True class \\ predicted", *map(str, range(1, len(names) + 1))), rows)


def _coverage(scores: dict[str, Any]) -> str:
    rows = [
        (f"{row['confidence']:.2f}", f"{row['images']:,}", _share(row["kept"]), _share(row["accuracy"]))
        for row in scores["coverage"]
        if 0 < row["kept"] < 100 or not row["confidence"]
    ]
    return table(("Confidence from", "Images", "Kept %", "Accuracy %"), rows)
