"""`vpet-fast cache ls|du|prune`."""

import time
from collections import Counter
from pathlib import Path

import click

from vpet_cli import options
from vpet_cli.output import echo_json, table
from vpet_fast.cache import KINDS, Cache, default_cache

kinds = click.option("--kind", "kinds", multiple=True, type=click.Choice(KINDS), help="Only these entries.")


def _open(folder: Path | None) -> Cache:
    return Cache(folder or default_cache())


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


@click.group()
def cache() -> None:
    """List, measure and prune the cache."""


@cache.command()
@kinds
@options.cache
@options.as_json
def ls(kinds: tuple[str, ...], cache: Path | None, as_json: bool) -> None:
    """List the entries, the most recently used first."""
    entries = [entry for entry in _open(cache).listing() if entry.kind in (kinds or [entry.kind])]
    if as_json:
        return echo_json([entry._asdict() for entry in entries])
    rows = [
        (e.kind, e.key, time.strftime("%Y-%m-%d %H:%M", time.localtime(e.used)), _megabytes(e.bytes))
        for e in entries
    ]
    click.echo(table(("Kind", "Key", "Last used", "Size"), rows, left=3))


@cache.command()
@options.cache
@options.as_json
def du(cache: Path | None, as_json: bool) -> None:
    """Show the entries' count and size by kind."""
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for entry in _open(cache).listing():
        counts[entry.kind] += 1
        sizes[entry.kind] += entry.bytes
    rows = [(kind, counts[kind], size) for kind, size in sizes.most_common()]
    rows.append(("total", counts.total(), sizes.total()))
    if as_json:
        return echo_json({kind: {"entries": count, "bytes": size} for kind, count, size in rows})
    click.echo(
        table(("Kind", "Entries", "Size"), [(kind, count, _megabytes(size)) for kind, count, size in rows])
    )


@cache.command()
@click.option(
    "--older-than", type=click.FloatRange(0), metavar="DAYS", help="Only entries unused for this long."
)
@click.option("--max-size", type=click.FloatRange(0), metavar="GB", help="Stop once the cache is this small.")
@kinds
@click.option("--all", "everything", is_flag=True, help="Every entry.")
@click.option("--dry-run", is_flag=True, help="Remove nothing.")
@options.cache
def prune(
    older_than: float | None,
    max_size: float | None,
    kinds: tuple[str, ...],
    everything: bool,
    dry_run: bool,
    cache: Path | None,
) -> None:
    """Remove entries, the least recently used first; by default those unused for 30 days."""
    if older_than is None:
        older_than = 0 if everything or kinds or max_size is not None else 30
    removed = _open(cache).prune(kinds, older_than * 86400, (max_size or 0) * 1e9, dry_run)
    size = _megabytes(sum(entry.bytes for entry in removed))
    click.echo(f"{'Would remove' if dry_run else 'Removed'} {len(removed):,} entries, {size}")
