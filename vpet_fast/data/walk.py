"""Which files of a folder count as images."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from vpet_fast.errors import VPetError

# HEIC cannot be decoded. It is here so that a phone's photos are reported, not passed over.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
)
# Besides these, every name that starts with a dot.
CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}


def find_images(paths: Iterable[str | os.PathLike[str]]) -> Iterator[Path]:
    """Each file that is named, and the images at any depth of each folder, in a stable order."""
    for path in map(Path, paths):
        if path.is_dir():
            yield from (Path(file) for file in walk(path) if is_image(file))
        elif path.exists():
            yield path
        else:
            raise VPetError(f"{path}: no such file or folder")


def is_image(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def walk(folder: Path) -> Iterator[str]:
    """The files at any depth. A folder that several links reach is visited once."""
    seen = set()
    stack = [folder]
    while stack:
        folder = stack.pop()
        if (real := folder.resolve()) not in seen:
            seen.add(real)
            files, folders = list_folder(folder)
            yield from files
            stack += reversed(folders)


def list_folder(folder: Path) -> tuple[list[str], list[Path]]:
    """Files (broken links among them) and subfolders, by name, without clutter and links that lead up."""
    files, folders = [], []
    try:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name.startswith(".") or entry.name.lower() in CLUTTER:
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.append(Path(entry))
            elif entry.is_symlink() and os.path.isdir(entry):  # noqa: PTH112
                if not _leads_up(Path(entry)):
                    folders.append(Path(entry))
            elif entry.is_symlink() or entry.is_file():
                files.append(entry.path)
    except OSError as error:
        raise VPetError(f"cannot list {folder}: {error.strerror}") from error
    return files, folders


def _leads_up(link: Path) -> bool:
    """Following such a link would loop, and would pull other classes and splits into this one."""
    target = link.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in Path(os.path.abspath(link)).parents)  # noqa: PTH100
