"""Data sets on Hugging Face. They are downloaded into its own cache and read in place."""

import glob
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from vpet_fast.data.sources import shards
from vpet_fast.data.sources.roles import ROLES
from vpet_fast.data.splits import Splits, some
from vpet_fast.errors import VPetError
from vpet_fast.hub import TIMEOUT_SECONDS, announce, explain


@dataclass(frozen=True)
class Repository:
    """A data set's repository on Hugging Face.

    Attributes:
        id: OWNER/NAME.
        revision: The commit to use, or None for the newest.
        totals: The numbers of images that a whole copy is known to have.
    """

    id: str
    revision: str | None = None
    totals: Collection[int] = ()


def read_hub(
    repo: Repository, name: str, cache_dir: Path, download: bool, label_column: str | None = None
) -> Splits:
    """Read a repository from the hub or, if that fails, from a whole copy in Hugging Face's cache.

    Args:
        repo: The repository.
        name: The data set's name in messages and results.
        cache_dir: The folder that holds our index of the files.
        download: False to make no request.
        label_column: The parquet column that holds the labels, if it has an unusual name.
    """

    def read(snapshot: Path, files: list[str]) -> Splits:
        source = f"Hugging Face {repo.id} at {snapshot.name[:10]}"
        splits = shards.read_shards(snapshot, files, name, source, cache_dir, label_column)
        if repo.revision in (None, snapshot.name):
            return splits
        return replace(splits, notes=(f"The pinned revision {repo.revision:.10} is not available.",))

    failure = None
    if download:
        try:
            downloaded = _download(repo)
        except Exception as error:  # The HTTP library, and so its errors, depend on the client's version.
            failure = error
        else:
            return read(*downloaded)

    partial = ""
    for snapshot in _snapshots(repo):
        files = shards.files_in(snapshot)
        missing = _missing(repo, snapshot, files)
        if missing:
            partial = partial or f" The copy in {snapshot} lacks {some(missing)}."
            continue
        if missing is not None or repo.totals:
            splits = read(snapshot, files)
            if missing is not None or len(splits.images) in repo.totals:
                offline = failure is not None and snapshot.name != repo.revision
                note = f"The last download of {repo.id} is used, since the hub did not give a newer one."
                return replace(splits, notes=(*splits.notes, *[note] * offline))
        partial = partial or f" The copy in {snapshot} may be partial, so it is not used."
    if isinstance(failure, VPetError):
        raise failure
    raise VPetError(f"cannot get {repo.id} from Hugging Face: {_cause(repo, failure)}.{partial}") from failure


def _download(repo: Repository) -> tuple[Path, list[str]]:
    """Fetch the files that are not in the cache yet. Returns the revision's folder and the files."""
    import huggingface_hub as hub
    from huggingface_hub.errors import RevisionNotFoundError

    try:
        info = hub.dataset_info(repo.id, revision=repo.revision, timeout=TIMEOUT_SECONDS, files_metadata=True)
    except RevisionNotFoundError:  # The owner has rewritten the history, or a mirror lacks it.
        info = hub.dataset_info(repo.id, timeout=TIMEOUT_SECONDS, files_metadata=True)
    sizes = {sibling.rfilename: sibling.size or 0 for sibling in info.siblings or ()}
    files = shards.needed_files(sizes, repo.id)
    snapshot = _storage(repo) / "snapshots" / str(info.sha)
    if absent := _absent(snapshot, files):
        announce(repo.id, sum(sizes[file] for file in absent))
    if absent or _missing(repo, snapshot, files) is None:
        # This also stores the revision's file list, by which a copy is known to be whole when offline.
        patterns = [*map(glob.escape, files)]
        hub.snapshot_download(repo.id, repo_type="dataset", revision=info.sha, allow_patterns=patterns)
    if absent := _absent(snapshot, files):
        raise ConnectionError(f"{some(absent)} did not arrive")
    return snapshot, files


def _storage(repo: Repository) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"datasets--{repo.id.replace('/', '--')}"


def _snapshots(repo: Repository) -> list[Path]:
    """The cached revisions: the pinned one first, and then the latest download first."""
    folders = filter(Path.is_dir, (_storage(repo) / "snapshots").glob("*"))
    return sorted(folders, key=lambda folder: (folder.name != repo.revision, -folder.stat().st_mtime))


def _absent(snapshot: Path, files: list[str]) -> list[str]:
    return [file for file in files if not (snapshot / file).is_file()]


def _missing(repo: Repository, snapshot: Path, files: list[str]) -> list[str] | None:
    """What a cached revision lacks, or None if nothing shows whether it is whole."""
    import huggingface_hub as hub

    with suppress(Exception):  # Only newer clients store a revision's file list, and not for single files.
        tree = hub.get_cached_repo_tree(repo.id, repo_type="dataset", revision=snapshot.name)
        return _absent(snapshot, shards.needed_files([entry.path for entry in tree], repo.id, extras=False))
    try:
        found = shards.find_shards(files, repo.id)
    except VPetError:
        return ["the train split"]
    roles, declared = {shard.role for shard in found}, set(_declared_splits(snapshot))
    missing = [f"the {split} split" for split in sorted(declared) if ROLES[split] not in roles]
    missing += shards.gaps(snapshot, found)
    counted = all(shards.count_of(snapshot, shard) for shard in found)
    # Without a card that lists the splits, only the published size can show that none is absent.
    return missing if missing or (counted and (declared or ("test" in roles and not repo.totals))) else None


def _declared_splits(snapshot: Path) -> Iterator[str]:
    """The splits that the data set's card lists, of those that we read."""
    from huggingface_hub import metadata_load

    with suppress(Exception):  # The card is optional, and anyone may write anything in it.
        card = metadata_load(snapshot / shards.CARD) or {}
        yield from (split["name"] for split in card["dataset_info"]["splits"] if split["name"] in ROLES)


def _cause(repo: Repository, error: Exception | None) -> str:
    """Why the hub did not give the repository, and what to do about it."""
    if error is None:
        return "a dry run does not download"
    cause, passing = explain(error)
    if not passing:
        return cause
    pin = f" --revision {repo.revision}" if repo.revision else ""
    return (
        f"{cause}. Run the command again, or run `hf download {repo.id} --repo-type dataset{pin} "
        f"--local-dir DIR/{repo.id.split('/')[-1]}` on another machine and add --data-dir DIR"
    )
