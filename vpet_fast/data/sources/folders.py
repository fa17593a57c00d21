"""What the names of a user's folders say about the images in them: their classes and their splits."""

import os
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from vpet_fast.data.sources.listing import ListedImage
from vpet_fast.data.sources.roles import PARTS, ROLES, parse_name, role_of
from vpet_fast.data.splits import TRAIN, some
from vpet_fast.data.walk import PassedOver, is_image, list_folder, relative, unsupported, walk
from vpet_fast.errors import VPetError


class FolderLayout:
    """The images under `root`, read as class folders or as folders of splits.

    A label table may overrule this reading, so what is wrong with it is raised only by `check`.

    Attributes:
        root: The data set's folder.
        splits: The folders of each role. There is no "labeled" one if the classes are the top folders.
        entries: The images that have a place in the layout.
        passed: The files in the layout that are not images, and the hidden ones.
        other_files: Those files, and the ones that lie near the top outside the layout.
    """

    def __init__(self, root: Path) -> None:
        self.root, self.passed = root, PassedOver()
        self.entries: list[ListedImage] = []
        self._stray: list[str] = []  # These images lie in labeled/ but in no class.
        self._empty: list[Path] = []
        self._nested: list[Path] = []
        loose, folders = list_folder(root, self.passed)
        self.splits = _split_folders(folders)
        taken = {folder for group in self.splits.values() for folder in group}
        self._outside = [folder for folder in folders if folder not in taken]
        self._loose = [file for file in loose if is_image(file)]
        if "labeled" not in self.splits:
            self._add_classes(self._outside, TRAIN)
            self._outside = []
        for role, group in self.splits.items():
            for folder in group:
                self._add_split(folder, role)
        for folder in self._outside:
            with suppress(VPetError):  # A closed folder outside the layout is no reason to stop.
                loose += list_folder(folder)[0]
        others = [file for file in loose if not is_image(file)]
        self.other_files = self.passed.files + others
        self.passed.files += [file for file in others if unsupported(file)]

    @cached_property
    def images(self) -> list[str]:
        """Every image under the root, inside the layout or not."""
        outside = [file for folder in self._outside for file in walk(folder) if is_image(file)]
        return [entry.path for entry in self.entries] + self._stray + self._loose + outside

    @cached_property
    def classes(self) -> list[str]:
        """The names of the folders that stand for classes."""
        return sorted({entry.label for entry in self.entries if entry.label is not None})

    @property
    def marks_classes(self) -> bool:
        """True if a labeled/ or unlabeled/ folder shows that the classes are no mere batches."""
        beside = "unlabeled" in self.splits and len(self.classes) > 1
        return beside or ("labeled" in self.splits and bool(self.classes))

    def check(self) -> None:
        """Raise an error if the folders alone do not give each labelled image one class."""
        if self._stray:
            raise VPetError(
                f"labelled images must be in a folder named after their class: {some(self._stray)}"
            )
        for role, rivals in self.splits.items():
            if len(rivals) > 1 and role != "unlabeled":
                raise VPetError(f"{rivals[0]} and {rivals[1]} both hold the {role} images; merge them")
        if "unlabeled" in self.splits and "labeled" not in self.splits:
            for name in self.classes:
                if role_of(name) in ("validation", "test"):
                    raise VPetError(
                        f"{self.root / name} could be a class or the {role_of(name)} images; "
                        "put the class folders in a labeled/ folder"
                    )
        if "labeled" not in self.splits:
            self._check_for_splits_as_classes()
        trained = {entry.label for entry in self.entries if entry.part == TRAIN} - {None}
        if len(trained) == 1 and (nested := [folder for folder in self._nested if folder.name in trained]):
            raise VPetError(
                f"{self.root} needs at least 2 classes, but all its labelled images are in "
                f"{nested[-1]}; if the folders in that one are the classes, move them up or pass it"
            )

    def notes(self, used: set[str]) -> list[str]:
        """What this reading leaves out or might mistake. `used` holds the images that a table added."""
        if used:
            outside = [file for file in self.images[len(self.entries) :] if file not in used]
        else:
            outside = self._loose + [f"{folder}{os.sep}" for folder in self._outside]
        findings: dict[str, list[str] | list[Path]] = {
            "Outside the layout, so not used: {}.": outside,
            "No images, so not a class: {}.": self._empty,
            "The classes are the top folders ({}), not the folders inside them.": self._nested,
        }
        return [text.format(some(relative(paths, self.root))) for text, paths in findings.items() if paths]

    def _check_for_splits_as_classes(self) -> None:
        """Refuses top folders such as trainval/ and test/ that hold folders of the same names."""
        inner = {folder: {path.name for path in list_folder(folder)[1]} for folder in self._nested}
        for folder in filter(lambda folder: role_of(folder.name), inner):
            for other in inner:
                if other != folder and len(shared := inner[folder] & inner[other]) > 1:
                    raise VPetError(
                        f"{self.root}: the classes could be {other.name} and {folder.name}, or the folders "
                        f"that both hold ({some(sorted(shared))}); name the training images' folder train/, "
                        "or put the class folders in a labeled/ folder"
                    )

    def _add_split(self, folder: Path, role: str) -> None:
        if role in ("unlabeled", "validation"):
            self._add(folder, None, PARTS[role])
            return
        files, classes = list_folder(folder, self.passed)
        (self._stray if role == "labeled" else self._loose).extend(filter(is_image, files))
        self.passed.files += [file for file in files if not is_image(file)]
        self._add_classes(classes, PARTS[role])

    def _add_classes(self, folders: list[Path], part: int) -> None:
        for folder in folders:
            start = len(self.entries)
            self._add(folder, folder.name, part)
            if len(self.entries) == start:
                self._empty.append(folder)
            # A folder's own files come before those of its subfolders, so the last image tells.
            elif Path(self.entries[-1].path).parent != folder and role_of(folder.name) != "unlabeled":
                self._nested.append(folder)

    def _add(self, folder: Path, label: str | None, part: int) -> None:
        for file in walk(folder, self.passed):
            if is_image(file):
                self.entries.append(ListedImage(file, label, part))
            else:
                self.passed.files.append(file)


def _split_folders(folders: list[Path]) -> dict[str, list[Path]]:
    """The folders of each role. A class may well be called `train`, so a name alone does not decide."""
    exact = {folder: ROLES[folder.name.lower()] for folder in folders if folder.name.lower() in ROLES}
    loose = {folder: role for folder in folders if (role := role_of(folder.name))}
    unlabeled = {folder: role for folder, role in loose.items() if role == "unlabeled"}
    # Names such as cars_train and cars_test differ only in their split.
    families: dict[str, dict[Path, str]] = defaultdict(dict)
    for folder in folders:
        role, rest = parse_name(folder.name)
        if role:
            families[rest][folder] = role
    for named in (exact, loose, *(family for family in families.values() if len(family) > 1)):
        training = [folder for folder, role in named.items() if role == "labeled"]
        roles = set((named | unlabeled).values())
        if training and (
            any(list_folder(folder)[1] for folder in training)
            or "test" in roles
            or (len(roles) > 1 and len(named | unlabeled) == len(folders))
            or (len(roles) > 1 and any(folder.name.lower() != "train" for folder in training))
        ):
            return _by_role(named | unlabeled)
    # The top folders are the classes. A test or validation folder among them repeats their names.
    names = {folder.name for folder in folders}
    held_out = {
        folder: role
        for folder, role in loose.items()
        if role != "labeled" and any(inner.name in names for inner in list_folder(folder)[1])
    }
    return _by_role(held_out | unlabeled)


def _by_role(roles: dict[Path, str]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for folder, role in roles.items():
        groups[role].append(folder)
    return dict(groups)
