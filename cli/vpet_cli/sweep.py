"""`vpet-fast sweep`."""

from typing import Any

import click

from vpet_cli import options
from vpet_cli.output import duration, echo_json, plan_table, table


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
@click.option("--student", metavar="BACKBONE:PEFT", help="[default: the first of each list]")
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
        click.echo(
            "\n".join(["", _outcome(result), *(note for note in result["notes"] if note not in shown)])
        )


def _heading(plan: dict[str, Any]) -> str:
    data, settings = plan["dataset"], plan["settings"]
    images = ", ".join(f"{count:,} {split}" for split, count in data["images"].items())
    return (
        f"{data['name']}: {len(data['classes'])} classes; {images} images\n"
        f"{plan['method']} with preset {plan['preset']}, seed {settings['seed']}, "
        f"{settings['image_size']} px; student {plan['student']}"
    )


def _outcome(result: dict[str, Any]) -> str:
    accuracy, jobs = result["accuracy"], result["jobs"]
    rows = [
        (
            name,
            f"{value:.1f}",
            f"{value - accuracy['labeled-only']:+.1f}",
            f"{result['balanced_accuracy'][name]:.1f}",
        )
        for name, value in accuracy.items()
    ]
    scores = table(("Method", "Test accuracy %", "Against labeled-only", "Balanced accuracy %"), rows)
    scores += f"\nThe commonest class is {result['majority_share'] or 0:.1f}% of the test images."
    warning = "The model may have collapsed: it puts most images in a few classes. See report.html.\n"
    return (
        f"{scores if rows else 'There are no test labels, so no accuracy.'}\n\n"
        f"{warning if result['collapsed'] else ''}"
        f"Preset {result['preset']}: {jobs['computed']} jobs computed and {jobs['cached']} cached "
        f"in {duration(result['seconds'])}. The run is in {result['out']}"
    )
