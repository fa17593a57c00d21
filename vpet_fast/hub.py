"""Downloads from Hugging Face into its own cache, where a file appears only when it is whole."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from vpet_fast.errors import VPetError

TIMEOUT_SECONDS = 20


class HubError(VPetError):
    """A file could not be fetched. The message is the cause, for the caller to put in context."""


def explain(error: Exception, repository: str) -> str:
    """One line on why a request for `repository` failed, and what to do about it."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{repository} is gated: accept its terms on Hugging Face and log in with `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"Hugging Face has no repository {repository}; if it is private, log in with `hf auth login`"
    cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__
    return f"cannot get {repository} from Hugging Face ({cause})"


def announce(repository: str, size: int) -> None:
    """States a download's size in bytes, and refuses it if the disk lacks the room."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE)
    free = shutil.disk_usage(
        next(path for path in (folder, *folder.absolute().parents) if path.exists())
    ).free
    if size > free:
        raise HubError(
            f"{repository} needs {size / 1e6:,.0f} MB and {folder} has {free / 1e6:,.0f} MB free: "
            "make room, or set HF_HOME to a larger disk"
        )
    if size >= 1e6:
        logging.getLogger("vpet_fast").warning(f"Downloading {repository}: {size / 1e6:,.0f} MB")


def model_file(repository: str, names: Sequence[str]) -> Path:
    """The first of these files that a model's repository has.

    An earlier download is used as it is, so a repeated run needs no network and keeps its weights.
    """
    import huggingface_hub as hub

    try:
        for name in names:
            if isinstance(path := hub.try_to_load_from_cache(repository, name), str):
                return Path(path)
        for name in names:
            try:  # unlike the download, this request gives up at once and says why
                found = hub.get_hf_file_metadata(hub.hf_hub_url(repository, name), timeout=TIMEOUT_SECONDS)
            except hub.errors.EntryNotFoundError:
                continue
            announce(repository, found.size or 0)
            return Path(hub.hf_hub_download(repository, name))
    except HubError:
        raise
    except Exception as error:  # the HTTP library, and so its errors, change with the client's version
        raise HubError(explain(error, repository)) from error
    raise HubError(f"{repository} has no {' or '.join(names)}")


def cached_models(names: Sequence[str]) -> list[str]:
    """The repositories of which one of these files is on disk."""
    import huggingface_hub as hub

    folders = Path(hub.constants.HF_HUB_CACHE).glob("models--*")
    repositories = (folder.name.removeprefix("models--").replace("--", "/") for folder in folders)
    return [r for r in repositories if any(isinstance(hub.try_to_load_from_cache(r, n), str) for n in names)]
