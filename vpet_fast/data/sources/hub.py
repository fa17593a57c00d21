"""Downloads from Hugging Face, into its own cache, where a file appears only when it is whole."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from vpet_fast.data import index
from vpet_fast.data.sources.shards import CLASS_NAMES, find_shards, read_shards
from vpet_fast.data.splits import Splits
from vpet_fast.errors import VPetError

TIMEOUT_SECONDS = 10


def read_hub(repo: str, name: str, cache_dir: Path, download: bool) -> Splits:
    """The repository as it is now or, without the hub, as it was at the last download that finished."""
    key = f"hf:{repo}".encode()
    failure = None
    if not download:
        failure = "a dry run does not download"
    else:
        try:
            root, files = _download(repo)
            index.save(cache_dir, key, {"root": np.array(str(root)), "files": np.array(files)})
        except VPetError:
            raise
        except (
            Exception
        ) as error:  # the HTTP library, and so its errors, change with the hub client's version
            failure = str(error).strip().split("\n")[0] or type(error).__name__
    if failure is not None:
        last = index.load(cache_dir, key)
        root, files = (Path(str(last["root"])), last["files"].tolist()) if last else (Path(), [])
        if not files or not all((root / file).is_file() for file in files):
            raise VPetError(
                f"cannot get {repo} from Hugging Face ({failure}). Check the name and the connection, or run "
                f"`hf download {repo} --repo-type dataset --local-dir DIR/{repo.split('/')[-1]}` "
                "on another machine and pass --data-dir DIR"
            )
    splits = read_shards(root, files, name, f"Hugging Face {repo} at {root.name[:10]}", cache_dir)
    if download and failure is not None:
        return replace(splits, notes=(f"The last download of {repo} is used ({failure}).",))
    return splits


def _download(repo: str) -> tuple[Path, list[str]]:
    """The folder of the newest revision, and the files fetched into it."""
    import huggingface_hub as hub
    from tqdm import tqdm

    info = hub.dataset_info(repo, timeout=TIMEOUT_SECONDS)
    listed = [sibling.rfilename for sibling in info.siblings or ()]
    files = [shard.file for shard in find_shards(listed, repo)] + [CLASS_NAMES] * (CLASS_NAMES in listed)
    for file in tqdm(files, f"Downloading {repo}", unit="file", delay=1, leave=False, disable=None):
        path = Path(hub.hf_hub_download(repo, file, repo_type="dataset", revision=info.sha))
    return path.parents[file.count("/")], files
