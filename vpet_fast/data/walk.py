"""Finds the images in folders, and says which files it leaves out and why."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from vpet_fast.data.splits import some
from vpet_fast.errors import VPetError, exists

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".avif", ".heic", ".heif", ".hif"),
)
# These are the kinds of file that users may expect us to read, each with what to do about it.
UNSUPPORTED = {
    ("DICOM file", "convert to PNG or TIFF"): ".dcm .dicom .ima",
    ("medical volume", "convert the slices to PNG or TIFF"): ".nii .nii.gz .nrrd .mha .mhd",
    ("microscope file", "convert to PNG or TIFF"): ".svs .ndpi .czi .nd2 .lif .lsm",
    ("camera raw file", "convert to JPEG or TIFF"): ".dng .cr2 .cr3 .nef .arw .raf .orf .rw2 .raw",
    ("drawing or document", "convert to PNG"): ".svg .pdf .eps .psd",
    ("image in an unsupported format", "convert to PNG or TIFF"): ".jxl .exr .hdr .fits .tga",
    ("array file", "save each image as PNG or TIFF"): ".npy .npz .mat .h5 .hdf5",
    ("video", "extract the frames"): ".mp4 .mov .avi .mkv .webm",
    ("zip archive", "unpack it first"): ".zip",
    ("compressed file or archive", "unpack it first"): ".tar .tgz .gz .bz2 .xz .zst .7z .rar",
    ("spreadsheet", "save it as CSV"): ".xlsx .xlsm .xls .ods .numbers",
}
_ENDINGS = {kind: tuple(endings.split()) for kind, endings in UNSUPPORTED.items()}
# Systems and tools leave these behind. They are never the user's data, so no note mentions them.
CLUTTER = {
    *("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"),
    *(".git", ".dvc", ".cache", ".venv", ".ipynb_checkpoints", ".thumbnails", ".appledouble", ".trashes"),
}


@dataclass
class PassedOver:
    """Collects what a search for images leaves out, so that the user can be told.

    Attributes:
        files: The files that are not named like images.
        hidden: The files and folders whose names start with a dot.
    """

    files: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)

    def notes(self, root: Path | None = None) -> list[str]:
        """A sentence for each cause, with paths relative to `root` if it is given."""
        causes = defaultdict(list)
        for file in self.files:
            kind = unsupported(file)
            causes["({}: {})".format(*kind) if kind else "(not named like an image)"].append(file)
        if hidden := [path for path in dict.fromkeys(self.hidden) if _holds_images(path)]:
            causes["(the name starts with a dot: rename it to use its images)"] = hidden
        return [f"Not used: {some(relative(paths, root))} {cause}." for cause, paths in causes.items()]


def find_images(paths: Iterable[str | os.PathLike[str]], passed: PassedOver | None = None) -> Iterator[Path]:
    """Yield each file that is named, and the images at any depth of each folder, in a stable order.

    Args:
        paths: Files and folders.
        passed: Receives what is left out of the folders.
    """
    for path in map(Path, paths):
        if path.is_dir():
            for file in walk(path, passed):
                if is_image(file):
                    yield Path(file)
                elif passed:
                    passed.files.append(file)
        elif exists(path):
            yield path
        else:
            raise VPetError(f"{path}: no such file or folder")


def is_image(path: str) -> bool:
    """True if `path` has the suffix of a format that we decode."""
    return path.lower().endswith(SUFFIXES)


def unsupported(path: str) -> tuple[str, str] | None:
    """The kind of file that `path` is and what to do about it, if it is one of UNSUPPORTED."""
    name = path.lower()
    return next((kind for kind, endings in _ENDINGS.items() if name.endswith(endings)), None)


def absolute(name: str | os.PathLike[str]) -> Path:
    """Resolve links, except a link to a table: its paths start from the folder that holds the link."""
    path = Path(name).expanduser()
    return path.parent.resolve() / path.name if path.is_file() else Path(os.path.realpath(path))


def relative(paths: Iterable[str | Path], root: Path | None) -> list[str]:
    """The `paths` inside `root` without that prefix, since notes go into results that users share."""
    prefix = os.path.join(root, "") if root else ""  # noqa: PTH118
    return [str(path).removeprefix(prefix) for path in paths]


def walk(folder: Path, passed: PassedOver | None = None) -> Iterator[str]:
    """Yield the files at any depth. A folder that several links reach is visited once.

    Args:
        folder: Where to start.
        passed: Receives the names that start with a dot.
    """
    seen = set()
    stack = [folder]
    while stack:
        folder = stack.pop()
        if (real := folder.resolve()) not in seen:
            seen.add(real)
            files, folders = list_folder(folder, passed)
            yield from files
            stack += reversed(folders)


def list_folder(folder: Path, passed: PassedOver | None = None) -> tuple[list[str], list[Path]]:
    """List the files, broken links among them, and the subfolders, each sorted by name.

    Args:
        folder: The folder to list. Clutter and links to a folder above it are left out.
        passed: Receives the names that start with a dot, which are left out too.
    """
    files, folders = [], []
    try:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name.lower() in CLUTTER:
                continue
            if entry.name.startswith("."):
                if passed and not entry.name.startswith("._"):  # macOS keeps attributes in `._NAME`.
                    passed.hidden.append(entry.path)
            elif entry.is_dir(follow_symlinks=False):
                folders.append(Path(entry))
            elif entry.is_symlink() and os.path.isdir(entry):  # noqa: PTH112
                if not _leads_up(Path(entry)):
                    folders.append(Path(entry))
            elif entry.is_symlink() or entry.is_file():
                files.append(entry.path)
    except OSError as error:
        raise VPetError(f"cannot list {folder}: {error.strerror}") from error
    return files, folders


def _holds_images(path: str) -> bool:
    with suppress(VPetError):  # It is a file, or a folder that is closed to us.
        return is_image(path) or any(map(is_image, walk(Path(path))))
    return False


def _leads_up(link: Path) -> bool:
    """True for a link to a folder above it, which would loop and mix other classes into this one."""
    target = link.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in Path(os.path.abspath(link)).parents)  # noqa: PTH100
