"""`vpet-fast sweep`."""

from typing import Any

import click

from vpet_cli import options
from vpet_cli.output import duration, echo_json, echo_text, paragraphs, plan_table, table

MIX_ROWS = 12  # with more classes, only the most and the least predicted are listed


@click.command()
@click.option(
    "--dataset",
    required=True,
    metavar="NAME_OR_FOLDER",
    help="A folder, a CSV, digits, dtd, sun397, resisc45, retinopathy, clevr-count, kitti or hf:OWNER/NAME.",
)
@click.option("--shots", type=int, metavar="N", help="Labelled images to draw for each class.")
@click.option("--preset", metavar="NAME", help="fast, small, instant, paper or released.  [default: fast]")
@click.option(
    "--method",
    metavar="NAME",
    help="v-pet, pet, st, labeled-only, fixmatch, flexmatch, softmatch or finessl.  [default: v-pet]",
)
@click.option("--backbones", metavar="A,B", help="The teachers' backbones.  [default: dinov2,clip]")
@click.option("--peft", metavar="A,B", help="The teachers' PEFT methods.  [default: the preset's]")
@click.option(
    "--student",
    metavar="BACKBONE:PEFT",
    help="The final model; one that is no teacher is distilled.  [default: the first of each list]",
)
@click.option(
    "--student-size",
    type=int,
    metavar="N",
    help="A distilled student's image size.  [default: that of its pretraining]",
)
@click.option("--ensemble", metavar="RULE", help="mean-labels, vote-softmax, mean-probs or mean-logits.")
@click.option(
    "--warm-start/--cold-start", default=None, help="Start the last model from the labelled-only one, or not."
)
@click.option("--class-shares", metavar="NAME=0.7,...", help="Known shares of the pool, for any classes.")
@click.option("--seed", type=int, metavar="N", help="Draws the labelled images and all else.  [default: 0]")
@options.experiment
@click.option("--out", type=options.PATH, metavar="DIR", help="The run folder.  [default: runs/DATASET-ID]")
@click.option(
    "--keep-images/--no-keep-images",
    default=True,
    help="Keep 500 small images in the run folder, for the int8 export.",
)
@options.dry_run
@options.as_json
def sweep(as_json: bool, **arguments: Any) -> None:
    """Train teachers, select them without labels, and train a student on their votes."""
    from vpet_fast.api import sweep as run

    dry_run = arguments["dry_run"]
    shown: list[str] = []

    def show_plan(plan: dict[str, Any]) -> None:
        shown.extend(plan["notes"])
        click.echo("\n".join([_heading(plan), *shown, "", plan_table(plan), ""]), err=as_json or not dry_run)

    result = run(on_plan=show_plan, **arguments)
    if as_json:
        echo_json(result)
    elif not dry_run:
        echo_text("\n".join(["", *(note for note in result["notes"] if note not in shown), _outcome(result)]))


def _heading(plan: dict[str, Any]) -> str:
    from vpet_fast.runs.verdict import census

    settings = plan["settings"]
    return (
        f"{plan['dataset']['name']}: {census(plan['dataset'])}\n"
        f"{plan['method']} with preset {plan['preset']}, seed {settings['seed']}, "
        f"{settings['image_size']} px; student {plan['student']}"
    )


def _outcome(result: dict[str, Any]) -> str:
    from vpet_fast.runs import verdict

    jobs, steps = result["jobs"], ["What to do next:"]
    for step in verdict.next_steps(result, result["repeat"]["dataset"], result["out"]):
        steps += [paragraphs([step.text], "- "), *(f"    {command}" for command in step.commands)]
    answer = [*verdict.findings(result), verdict.CONFIDENCE[result["calibration"]["kind"]]]
    parts = (
        _accuracies(result) if result["accuracy"] else _class_mix(result["class_mix"]),
        paragraphs(answer),
        "\n".join(steps),
        f"Preset {result['preset']}: {jobs['computed']} jobs computed and {jobs['cached']} cached "
        f"in {duration(result['seconds'])}. The run is in {result['out']}",
    )
    return "\n\n".join(parts)


def _accuracies(result: dict[str, Any]) -> str:
    rows = [
        (
            name,
            f"{value:.1f}",
            "{:.1f} to {:.1f}".format(*result["accuracy_interval"][name]),
            f"{value - result['accuracy']['labeled-only']:+.1f}",
            f"{result['balanced_accuracy'][name]:.1f}",
        )
        for name, value in result["accuracy"].items()
    ]
    return table(
        ("Method", "Test accuracy %", "95% interval", "Against labeled-only", "Balanced accuracy %"), rows
    )


def _class_mix(shares: dict[str, float]) -> str:
    rows = [(name, f"{share:.1f}") for name, share in sorted(shares.items(), key=lambda item: -item[1])]
    if len(rows) > MIX_ROWS:
        end = MIX_ROWS // 2 - 1
        rows[end:-end] = [(f"({len(rows) - 2 * end:,} more)", "")]
    return table(("Predicted class", "Share of images %"), rows)
