"""A user's own data set: a label table, a folder of classes or splits, or a folder with label tables."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vpet_fast.data.sources.discovery import FoundTable, find_tables, is_renaming, names_no_image
from vpet_fast.data.sources.folders import FolderLayout
from vpet_fast.data.sources.label_tables import OWN_HEADER, Columns, read_label_table
from vpet_fast.data.sources.listing import ListedImage, build, no_labels
from vpet_fast.data.sources.locating import ImageFinder, locate
from vpet_fast.data.sources.roles import PARTS, parse_name, role_of
from vpet_fast.data.splits import TEST, TRAIN, VALIDATION, Splits, some
from vpet_fast.data.walk import is_image, relative, unsupported, walk
from vpet_fast.errors import VPetError

_PLACEHOLDER_ROWS = 5  # Fewer test images may have one class by chance.


class Listing(NamedTuple):
    """A data set's images, before any of them is opened.

    Attributes:
        source: What results give as the origin of the data.
        entries: The images.
        notes: What the reader has to tell the user.
        tables: The label tables that were read.
    """

    source: str
    entries: list[ListedImage]
    notes: list[str]
    tables: tuple[Path, ...] = ()


def read_table(file: Path, columns: Columns, cache_dir: Path) -> Splits:
    """Read the images that one label table lists, and no others.

    Args:
        file: The table.
        columns: The columns that the user named.
        cache_dir: The folder that holds the index of file hashes.
    """
    source, entries, notes, _ = list_table(file, columns)
    return build(file, source, entries, notes, cache_dir)


def list_table(file: Path, columns: Columns) -> Listing:
    """List the images that `read_table` reads, from the same `file` and `columns`."""
    if kind := unsupported(file.name):
        raise VPetError(f"{file} is not a folder or a label table ({kind[0]}: {kind[1]})")
    if is_image(file.name):
        raise VPetError(f"{file} is one image; pass a folder of images or a label table")
    table = read_label_table(file, columns)
    if not table.rows:
        raise VPetError(f"{file} has no images: it has no rows")
    files = ImageFinder(file.parent, lambda: filter(is_image, walk(file.parent))).find(table)
    if not any(files):
        raise names_no_image(table)
    return Listing(f"table {file.name}", listed_in([FoundTable(table, files)], None), [], (file,))


def read_folder(root: Path, columns: Columns, cache_dir: Path) -> Splits:
    """Read a folder by its label tables if it has any, and otherwise by the names of its folders.

    Args:
        root: The folder.
        columns: The columns that the user named. Naming one makes the tables overrule the folders.
        cache_dir: The folder that holds the index of file hashes.
    """
    source, entries, notes, _ = list_images(root, columns)
    return build(root, source, entries, notes, cache_dir)


def list_images(root: Path, columns: Columns, to_label: bool = False, without: Path | None = None) -> Listing:
    """List the images that `read_folder` reads.

    Args:
        root: The folder.
        columns: The columns that the user named.
        to_label: True if labels are still to be given. The folder then needs none, and the folders in it
            are classes only if a labeled/ or unlabeled/ folder says so.
        without: A label table to pass over.
    """
    layout = FolderLayout(root)
    sorted_by_class = layout.marks_classes or not to_label
    finder = ImageFinder(root, lambda: layout.images)
    try:
        tables, unused = find_tables(layout, finder, columns, without)
    except VPetError:
        if layout.images or not any(map(unsupported, layout.passed.files)):
            raise
        tables, unused = [], {}  # The cause is that the images are still in a zip file, or are DICOM.
    read = {*unused, str(without), *(str(found.table.file) for found in tables)}
    layout.passed.files = [file for file in layout.passed.files if file not in read]
    notes = layout.passed.notes(root)
    for reason in dict.fromkeys(unused.values()):
        files = [file for file in unused if unused[file] == reason]
        notes.append(f"Not used: {some(relative(files, root))} ({reason}).")

    if tables:
        used = tuple(found.table.file for found in tables)
        names, forced = some(relative(used, root)), any(columns) or not sorted_by_class
        entries, table_notes = _combine(layout, finder, tables, names, forced)
        return Listing(f"folder {root.name}, labelled by {names}", entries, table_notes + notes, used)
    if layout.images and not sorted_by_class:
        if len(layout.classes) > 1:
            folders = some(layout.classes)
            notes.append(
                f"The folders {folders} are not taken for classes. If they are, put them in labeled/."
            )
        return Listing(f"folder {root.name}", _unlisted(layout, finder, set()), notes)
    if not layout.classes and layout.images:
        raise no_labels(root, len(layout.images), notes)
    if not layout.classes:
        expected = "Expected CLASS/IMAGE, or labeled/CLASS/IMAGE and unlabeled/IMAGE."
        raise VPetError(" ".join([f"{root} has no images that can be read.", *(notes or [expected])]))
    layout.check()
    if len(layout.classes) == 1 and role_of(f"train {layout.classes[0]}"):  # It is `images` or the like.
        raise no_labels(root, len(layout.images), notes)
    source = f"{'folders' if layout.splits else 'class folders'} {root.name}"
    return Listing(source, layout.entries, layout.notes(set()) + notes)


def listed_in(tables: list[FoundTable], finder: ImageFinder | None) -> list[ListedImage]:
    """The images that the tables list, each once in a split.

    With a `finder`, a table that has no split column takes it from its own name or the image's folder.
    """
    labels: dict[str, tuple[str, str]] = {}
    roles: dict[str, dict[str | None, None]] = {}
    for found in tables:
        table = found.table
        # Among several tables, cars_test.csv is a split. On its own, blood_test.csv is not.
        own_role = parse_name(table.file.stem)[0] if len(tables) > 1 else role_of(table.file.stem)
        for row, path in zip(table.rows, paths_of(found, finder), strict=True):
            role = row.role
            if role is None and finder:
                of_folder = finder.role_of_folder(path)
                role = own_role or (None if of_folder == "unlabeled" else of_folder)
            roles.setdefault(path, {})[None if role == "test" and not row.label else role] = None
            if row.label and role not in ("unlabeled", "validation"):
                label, place = labels.setdefault(path, (row.label, f"{table.file}, {row.place}"))
                if label != row.label:
                    raise VPetError(
                        f"{row.written!r} has several labels: {label!r} in {place}, and {row.label!r} "
                        f"in {table.file}, {row.place}; keep one"
                    )
    return [
        ListedImage(path, labels[path][0] if path in labels and part != VALIDATION else None, part)
        for path, named in roles.items()
        for part in sorted({PARTS[role] for role in named if role} or {TRAIN})
    ]


def paths_of(found: FoundTable, finder: ImageFinder | None) -> Iterator[str]:
    """The absolute path of each row's image, present or not, spelled as by any `finder`'s walk."""
    table, files = found
    for row, file in zip(table.rows, files, strict=True):
        if file is None and "\n" in row.written:
            raise VPetError(f"{table.file}, {row.place}: the path has a line break in it")
        path = file or locate(table.file.parent, row.written)
        yield _inside(finder.root, path) if finder else path


def _inside(root: Path, path: str) -> str:
    """Spell a path as a walk of `root` does, although it has `./` in it or leads through another link."""
    if path.startswith(f"{root}{os.sep}") and ".." not in path:
        return os.path.normpath(path)
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)  # noqa: PTH118


def _combine(
    layout: FolderLayout, finder: ImageFinder, tables: list[FoundTable], names: str, forced: bool
) -> tuple[list[ListedImage], list[str]]:
    """The images of a folder that has label tables, and the notes on how it was read."""
    listed = listed_in(tables, finder)
    if not any(found.table.header[:3] == OWN_HEADER for found in tables):  # A few checks may well agree.
        _check_placeholders(layout, listed, names)
    paths = {entry.path for entry in listed}
    in_folders = {entry.path: entry for entry in layout.entries}
    of_folder = {
        path: _plain(entry.label)
        for path, entry in in_folders.items()
        if entry.label and role_of(entry.label) != "unlabeled"
    }
    # Each pair of a folder's name and a table's label that some image has, with one such image.
    pairs = {(of_folder[e.path], _plain(e.label)): e.path for e in listed if e.label and e.path in of_folder}
    folders, labels = {pair[0] for pair in pairs}, {pair[1] for pair in pairs}
    numbered = is_renaming(pairs) and all(map(str.isdecimal, labels))
    if numbered and not forced and not folders & labels:  # The table only numbers the class folders.
        name_of = {label: folder for folder, label in pairs}
        listed = [entry._replace(label=name_of.get(entry.label or "", entry.label)) for entry in listed]
        pairs = {(folder, folder): path for (folder, _), path in pairs.items()}
    conflicts = {pair: path for pair, path in pairs.items() if pair[0] != pair[1]}
    used = tables[0].table.used
    note = f"Labels are read from {names}, columns {used.path!r} and {used.label!r}"
    note += " (its `confidence` column suggests a model's guesses)" * ("confidence" in tables[0].table.header)

    if layout.marks_classes and not conflicts:
        # The table adds to the class folders. An image that has a label from its folder keeps it.
        added = {e.path: e for e in listed if e.path not in in_folders or e.label or e.part != TRAIN}
        for path in added.keys() & of_folder.keys():
            kept = in_folders[path]
            added[path] = kept if added[path].part in (TRAIN, kept.part) else added[path]
        return [*(in_folders | added).values()], [f"{note}, and from the folders.", *layout.notes(paths)]

    both = (
        f"; to use the table alone pass --label-column {used.label!r}, "
        f"and to use the folders move it out of {layout.root}"
    )
    says_labeled = any(f.name.lower().startswith("label") for f in layout.splits.get("labeled", []))
    says_labeled |= layout.marks_classes and "unlabeled" in layout.splits
    if conflicts and not forced and (says_labeled or labels & set(of_folder.values())):
        (folder, label), path = next(iter(conflicts.items()))
        raise VPetError(f"{path} is {folder!r} by its folder but {label!r} in {names}{both}")
    labelled = {entry.path for entry in listed if entry.label or entry.part == VALIDATION}
    if pairs and not conflicts and not forced and (others := len(of_folder.keys() - labelled)):
        raise VPetError(
            f"{layout.root}: {others:,} images have a class by their folder but no label in {names}{both}"
        )
    unlisted = _unlisted(layout, finder, paths)
    note += ", not from the names of folders" * bool(conflicts)
    note += f"; the {len(unlisted):,} images not listed there are unlabelled" * bool(unlisted)
    return listed + unlisted, [f"{note}."]


def _unlisted(layout: FolderLayout, finder: ImageFinder, listed: set[str]) -> list[ListedImage]:
    """The folder's images, other than the `listed` ones, without labels."""
    return [
        ListedImage(path, None, VALIDATION if finder.role_of_folder(path) == "validation" else TRAIN)
        for path in layout.images
        if path not in listed
    ]


def _check_placeholders(layout: FolderLayout, listed: list[ListedImage], names: str) -> None:
    """Refuses a test set that a table fills with one value, as competitions do for labels they withhold."""
    labels = [entry.label for entry in listed if entry.part == TEST]
    label = labels[0] if len(labels) >= _PLACEHOLDER_ROWS and len(set(labels)) == 1 else None
    if label and not re.fullmatch(r"-1(\.0+)?", label) and role_of(label) != "unlabeled":
        raise VPetError(
            f"{layout.root}: all {len(labels):,} test images have the label {label!r} in {names}. If that is "
            "a placeholder, remove those rows; if it is their class, pass one table with a split column "
            "as --dataset"
        )


def _plain(label: str) -> str:
    return " ".join(unicodedata.normalize("NFC", label).split())
