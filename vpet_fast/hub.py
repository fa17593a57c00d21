"""Downloads from Hugging Face into its own cache, where a file appears only when it is whole."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from vpet_fast.errors import VPetError

TIMEOUT_SECONDS = 10


class HubError(VPetError):
    """A download failed, for the reason in the message."""


def explain(error: Exception) -> tuple[str, bool]:
    """One line on why a request to the hub failed, and whether asking again later may help."""
    from huggingface_hub import errors

    while isinstance(error, FileNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # the client reports most failures as a file that is not in the cache
    login = "log in with `hf auth login`"
    if isinstance(error, errors.GatedRepoError):
        return f"it is gated; accept its terms on its Hugging Face page, and {login}", False
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"there is no such repository, or it is private; check the name, or {login}", False
    if isinstance(error, errors.HFValidationError):
        return "that is not a repository's name, which has the form OWNER/NAME", False
    cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
        return f"access is refused ({cause.partition('. ')[0]}); {login}", False
    return cause, True


def announce(repository: str, size: int) -> None:
    """States the size of a download of `size` bytes, and refuses one that the disk has no room for."""
    from huggingface_hub import constants
    from tqdm import tqdm

    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    free = shutil.disk_usage(next(filter(Path.exists, (cache, *cache.parents)))).free
    needed, left = (tqdm.format_sizeof(count, "B") for count in (size, free))
    if size > free:
        raise HubError(
            f"{repository} needs {needed} more in {cache}, which has {left} free; "
            "make room, or set HF_HUB_CACHE to a folder on a larger disk"
        )
    logging.getLogger("vpet_fast").warning(f"Downloading {needed} of {repository} to {cache} ({left} free)")


def model_file(repository: str, names: Sequence[str]) -> Path:
    """The first of these files that a model's repository has.

    An earlier download is used as it is, so a repeated run needs no network and keeps its weights.
    """
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError

    try:
        if path := cached_file(repository, names):
            return path
        for name in names:
            try:  # unlike the download, this request gives up at once and says why
                found = hub.get_hf_file_metadata(hub.hf_hub_url(repository, name), timeout=TIMEOUT_SECONDS)
            except EntryNotFoundError:
                continue
            if not name.endswith(".json"):
                announce(repository, found.size or 0)
            return Path(hub.hf_hub_download(repository, name))
    except HubError:
        raise
    except Exception as error:  # the HTTP library, and so its errors, change with the client's version
        raise HubError(f"cannot get {repository} from Hugging Face: {explain(error)[0]}") from error
    raise HubError(f"{repository} has no {' or '.join(names)}")


def cached_file(repository: str, names: Sequence[str]) -> Path | None:
    """The first of these files of a model's repository that is on disk."""
    import huggingface_hub as hub

    found = (hub.try_to_load_from_cache(repository, name) for name in names)
    return next((Path(path) for path in found if isinstance(path, str)), None)


def cached_models(names: Sequence[str]) -> list[str]:
    """The repositories of which one of these files is on disk."""
    import huggingface_hub as hub

    folders = Path(hub.constants.HF_HUB_CACHE).glob("models--*")
    repositories = (folder.name.removeprefix("models--").replace("--", "/") for folder in folders)
    return [repository for repository in repositories if cached_file(repository, names)]
