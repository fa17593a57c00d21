"""What results mean, in plain sentences that the terminal and the report share."""

import shlex
from typing import Any, NamedTuple

from vpet_fast.data.splits import some
from vpet_fast.runs.scorecard import mistakes

SIGNIFICANT = 0.05  # a p-value
WEAK_RECALL = 60  # percent; a class under this is named
WIDE_INTERVAL = 20  # points
WORTH_KEEPING = 95, 20  # the accuracy and the share of the images, in percent, that make a threshold useful
CHECK_IMAGES = 50
CONFIDENCE = {
    "test-labels": "Confidence is calibrated on the test labels.",
    "agreement": (
        "Confidence is only roughly calibrated, on how often independent guesses agree. They can be wrong "
        "together, so it may be far too high."
    ),
    "none": "Confidence is not calibrated, so do not read it as a probability.",
}


class Finding(NamedTuple):
    """A short answer and its grounds."""

    answer: str
    detail: str
    tone: str = ""  # "good" or "bad"

    def __str__(self) -> str:
        return f"{self.answer} {self.detail}"


class Step(NamedTuple):
    """Something to do next, and the commands or options for it."""

    text: str
    commands: tuple[str, ...] = ()


def census(dataset: dict[str, Any]) -> str:
    """The images of the "dataset" of a plan or of results.json, with each counted once."""
    counts = dataset["distinct_images"]
    roles = {
        "labeled": "labelled",
        "unlabeled": "unlabelled",
        "validation": "for validation",
        "test": "for testing",
    }
    parts = ", ".join(f"{counts[key]:,} {role}" for key, role in roles.items() if counts[key])
    return f"{sum(counts.values()):,} images in {len(dataset['classes']):,} classes: {parts}"


def quality(scores: dict[str, Any] | None, noun: str = "test images") -> Finding:
    """How good the model is against the majority baseline, from a scorecard's summary if there is one."""
    if scores is None:
        return Finding(
            "Accuracy is unknown.", "There are no test labels, so the model may be excellent or useless."
        )
    (low, high), majority = scores["interval"], scores["majority_share"]
    present = sum(row["images"] > 0 for row in scores["classes"].values())
    answer = f"The model is right on {scores['accuracy']:.1f}% of {scores['images']:,} {noun}."
    detail, tone = f"The 95% interval is {low:.1f} to {high:.1f}%.", ""
    if present > 1:
        tone = "good" if low > majority else "bad" if high < majority else ""
        than = {"good": "better than", "bad": "worse than", "": "not clearly different from"}[tone]
        detail += (
            f" That is {than} always answering {scores['majority_class']!r}, which gets {majority:.1f}%."
            f" With all classes counting alike it gets {scores['balanced_accuracy']:.1f}%,"
            f" where a guess gets {100 / present:.1f}%."
        )
    return Finding(answer, detail, tone)


def weakness(scores: dict[str, Any] | None) -> Finding | None:
    """The class that loses the most images, among those that the model often misses."""
    rows = {} if scores is None else scores["classes"]
    weak = [name for name, row in rows.items() if row["images"] >= 5 and row["recall"] < WEAK_RECALL]
    if scores is None or not weak:
        return None
    name = max(weak, key=lambda name: rows[name]["images"] * (100 - rows[name]["recall"]))
    rivals = [given for true, given, _ in mistakes(scores) if true == name]
    detail = [f"It most often calls them {given!r}." for given in rivals[:1]]
    if others := len(weak) - 1:
        detail.append(
            f"{others:,} other class{'es are' if others > 1 else ' is'} also found less than "
            f"{WEAK_RECALL}% of the time."
        )
    answer = f"It misses {100 - rows[name]['recall']:.0f}% of the {name!r} images."
    return Finding(answer, " ".join(detail), "bad")


def benefit(results: dict[str, Any]) -> Finding:
    """Whether the unlabelled images helped."""
    change = results["against_labeled_only"]
    if results["method"] == "labeled-only":
        return Finding(
            "The unlabelled images were not trained on.",
            "This method uses them only to choose among its trials.",
        )
    if change["p_value"] is None:
        return Finding(
            "Whether the unlabelled images helped is unknown.",
            f"Training on them changed {change['changed']:.0f}% of the model's answers.",
        )
    p, tone = change["p_value"], "good" if change["fixed"] > change["broken"] else "bad"
    tone = tone if p < SIGNIFICANT else ""
    effect = {"good": "helped", "bad": "did harm", "": "made no clear difference"}[tone]
    return Finding(
        f"The unlabelled images {effect}.",
        f"The labelled images alone give {results['accuracy']['labeled-only']:.1f}%. With the others, "
        f"{change['fixed']:,} test images become right and {change['broken']:,} wrong "
        f"(McNemar's test, p {'< 0.001' if p < 0.001 else f'= {p:.3f}'}).",
        tone,
    )


def findings(results: dict[str, Any]) -> list[Finding]:
    """The answer of a sweep: how good the model is, where it fails, and whether the pool helped."""
    found = [quality(results["evaluation"]), weakness(results["evaluation"]), benefit(results)]
    if results["collapsed"]:
        name, share = max(results["class_mix"].items(), key=lambda item: item[1])
        detail = (
            f"It calls {share:.0f}% of the images {name!r}, and almost never finds half of the classes or "
            "more. Check their labels, and label more of their images."
        )
        found.insert(0, Finding("The model may have collapsed.", detail, "bad"))
    return [finding for finding in found if finding]


def next_steps(results: dict[str, Any], data: str | None, run: str) -> list[Step]:
    """What to do after a sweep, the most useful first.

    Args:
        results: the content of results.json.
        data: the data set's path for commands, or None if it has none.
        run: the run folder's path for commands.
    """
    scores, settings, steps = results["evaluation"], results["settings"], []
    takes_shares = settings["smoothing"] and settings["method"] in ("v-pet", "pet", "st")
    takes_shares &= not settings["class_shares"]

    def on_data(*commands: str) -> tuple[str, ...]:
        paths = {"data": shlex.quote(data or ""), "run": shlex.quote(run)}
        return tuple(f"vpet-fast {command.format(**paths)}" for command in commands if data)

    check = on_data(
        f"suggest {{data}} --random --count {CHECK_IMAGES} --out check.csv", "evaluate {run} check.csv"
    )
    if scores is None:
        steps.append(
            Step(f"Measure the accuracy: label {CHECK_IMAGES} random images, and score them.", check)
        )
        text = "Compare the predicted class mix with what you know. If it is far off, so is the model."
        text += " If you know a class's share, repeat the sweep with it." * takes_shares
        steps.append(Step(text, ("--class-shares NAME=0.7",) * takes_shares))
    else:
        name, (low, high) = scores["majority_class"], scores["interval"]
        true, given = scores["majority_share"], 100 * scores["classes"][name]["predicted"] / scores["images"]
        if takes_shares and true - given > max(15, high - low) and true < 99:
            option = shlex.quote(f"{name}={true / 100:.2f}")
            text = (
                f"{name!r} is {true:.0f}% of the test images but {given:.0f}% of the answers. If your "
                "unlabelled images have that mix too, repeat the sweep with this option."
            )
            steps.append(Step(text, (f"--class-shares {option}",)))
        if high - low > WIDE_INTERVAL:
            steps.append(Step("Label more random test images: these are too few for a firm figure.", check))
        if sure := threshold(scores):
            steps.append(Step(sure))
    if count := results["strays"]["count"]:
        first = some([image["path"] for image in results["strays"]["images"]], 2, count)
        text = (
            f"Look at the unlabelled images that seem to belong to no class: {first}. Remove those that do "
            'not belong, or give them a class. results.json lists them under "strays".'
        )
        steps.append(Step(text))
    if scores and scores["interval"][0] >= 90:
        steps.append(Step("Put the model to use.", (f"vpet-fast export {shlex.quote(run)}",)))
    elif results["dataset"]["shots"]:
        steps.append(Step("For a better model, give it more labels: repeat the sweep with more --shots."))
    else:
        text = "For a better model, label more images and repeat the sweep."
        steps.append(Step(text, on_data("label {data}")))
    return steps


def threshold(scores: dict[str, Any]) -> str | None:
    """Names the lowest confidence above which the answers are nearly all right, if there is one."""
    accuracy, share = WORTH_KEEPING
    for row in scores["coverage"]:
        if row["kept"] >= share and row["images"] >= 20 and row["accuracy"] >= accuracy:
            text = (
                f"Accept answers from confidence {row['confidence']:g} up, and check the rest yourself: "
                f"that keeps {row['kept']:.0f}% of the images, of which {row['accuracy']:.1f}% are right."
            )
            return text if row["kept"] < 100 else None
    return None
