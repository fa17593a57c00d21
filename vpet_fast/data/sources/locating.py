"""Finds the file that a table means by a path, a bare id, or an address from a labelling tool."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from vpet_fast.data.sources import label_studio
from vpet_fast.data.sources.label_tables import LabelTable, Row
from vpet_fast.data.sources.roles import parse_name, role_of
from vpet_fast.data.splits import some
from vpet_fast.data.walk import is_image, relative
from vpet_fast.errors import VPetError

_URL = re.compile(r"[a-z][a-z0-9+]+://")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


def locate(folder: Path, written: str) -> str:
    """The file that a list in `folder` means by `written`, even if it was written on another system."""
    try:
        os.fsencode(written)
    except UnicodeEncodeError as error:
        raise VPetError(f"{folder}: {written!a} cannot be a file's name in this system's encoding") from error
    slashed = written.replace("\\", "/")
    spellings = (written, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")))
    paths = [os.path.join(folder, spelling) for spelling in dict.fromkeys(spellings)]  # noqa: PTH118
    return paths[0] if len(paths) == 1 else next(filter(os.path.exists, paths), paths[0])


class ImageFinder:
    """Matches the rows of label tables with the images in a folder.

    Args:
        root: The folder.
        images: Lists the folder's images. It is called only if a row's path does not lead to a file.
    """

    def __init__(self, root: Path, images: Callable[[], Iterable[str]]) -> None:
        self.root, self._images = root, images

    def find(self, table: LabelTable) -> list[str | None]:
        """The file of each row of `table`, or None where there is no such image."""
        paths = (locate(table.file.parent, row.written) for row in table.rows)
        found = [path if os.path.isfile(path) else None for path in paths]  # noqa: PTH113
        # Where other rows lead to files, a path that does not is a missing image. A namesake is not it.
        literal = any(found)
        pending = {
            at: row
            for at, row in enumerate(table.rows)
            if not found[at] and (not literal or not is_image(row.written) or _address(row.written))
        }
        (beside,) = relative([os.path.join(table.file.parent, "")], self.root)  # noqa: PTH118

        def by_path(row: Row) -> list[str]:
            """Look first beside the table, and in a folder that is named after the row's label."""
            name = _nfc(row.written)
            near = self._whole.get(beside.replace(os.sep, "/") + name)
            near = near or self._tails.get(f"{row.label}/{name}")
            return near or self.by_path(row.written)

        for search in (by_path, lambda row: self._by_name(row.written)):
            matches = {at: search(row) for at, row in pending.items()}
            for at, files in matches.items():
                found[at] = self._choose(files, table, pending[at])
            if any(matches.values()):
                break
        return found

    def by_path(self, written: str) -> list[str]:
        """The images whose path ends in `written`, with or without a suffix, or with which it ends."""
        path = _nfc(_address(written) or written.replace("\\", "/")).removeprefix("./")
        if upload := label_studio.UPLOAD.search(path):
            stored = self._tails.get(path.rpartition("/")[2])
            return stored or self._uploads.get(upload["name"], [])
        if files := self._tails.get(path):
            return files
        # The table may have been written above this folder, or where the folder had another place.
        parts = path.split("/")[-32:]
        for start in range(1, len(parts)):
            tail = "/".join(parts[start:])
            whole = [file for file in self._whole.get(tail, []) if "/" in tail or self._is_moved(written)]
            if whole:
                return whole
        return []

    def role_of_folder(self, file: str) -> str | None:
        """The split that the outermost folder of `file` with such a name stands for."""
        (path,) = relative([file], self.root)
        folders = [] if os.path.isabs(path) else path.split(os.sep)[:-1]  # noqa: PTH117, PTH206
        return next(filter(None, map(role_of, folders)), None)

    def _by_name(self, written: str) -> list[str]:
        """For a path from another machine, the images that share the longest ending with it."""
        if not self._is_moved(written):
            return []
        parts = _nfc(_address(written) or written.replace("\\", "/")).split("/")[-32:]
        return next(filter(None, (self._tails.get("/".join(parts[at:])) for at in range(len(parts)))), [])

    def _is_moved(self, written: str) -> bool:
        """True if `written` is an address, or lies in a folder that is elsewhere or is now the root."""
        folder = written.replace("\\", "/").rpartition("/")[0]
        if _address(written) or folder == self.root.name:
            return True
        return bool(_ABSOLUTE.match(folder)) and not os.path.isdir(folder)  # noqa: PTH112

    def _choose(self, files: list[str], table: LabelTable, row: Row) -> str | None:
        """Tell namesakes apart by the table's folder and the row's split."""
        role = row.role or parse_name(table.file.stem)[0]
        if role == "labeled":  # Competitions often number their training and test images alike.
            files = [file for file in files if self.role_of_folder(file) != "test"]
        for fits in (
            lambda file: Path(file).is_relative_to(table.file.parent),
            lambda file: role and self.role_of_folder(file) == role,
        ):
            if len(files) > 1:
                files = [*filter(fits, files)] or files
        if len(files) > 1:
            raise VPetError(
                f"{table.file}, {row.place}: {row.written!r} could be any of "
                f"{some(relative(files, self.root))}; write its whole path"
            )
        return files[0] if files else None

    @cached_property
    def _whole(self) -> dict[str, list[str]]:
        """The images by their path in the folder, with and without its suffix."""
        index, files = defaultdict(list), list(self._images())
        for file, path in zip(files, relative(files, self.root), strict=True):
            path = _nfc(path.replace(os.sep, "/"))
            index[path].append(file)
            index[path.rpartition(".")[0]].append(file)
        return index

    @cached_property
    def _tails(self) -> dict[str, list[str]]:
        """The images by every ending of their path that starts at a folder or at the file's name."""
        index: dict[str, list[str]] = defaultdict(list)
        for path, files in self._whole.items():
            while path:
                index[path] += files
                path = path.partition("/")[2]
        return index

    @cached_property
    def _uploads(self) -> dict[str, list[str]]:
        """The images by the name that Label Studio gives them."""
        index: dict[str, list[str]] = defaultdict(list)
        for name, files in self._tails.items():
            if "/" not in name:
                index[label_studio.uploaded_name(name)] += files
        return index


def _address(written: str) -> str | None:
    """The path inside a URL or one of Label Studio's addresses, or None for anything else."""
    if local := label_studio.LOCAL_FILE.search(written):
        return unquote(local["path"]).replace("\\", "/")
    if _URL.match(written) or label_studio.UPLOAD.search(written):
        return unquote(written.partition("?")[0])
    return None


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)
