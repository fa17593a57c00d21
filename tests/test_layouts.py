"""Folders and label tables as other tools write them. Each must equal its plain twin, or stop."""

import json
import os
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from image_files import fill, png, put
from vpet_fast.data import write_csv
from vpet_fast.data.sources import discovery
from vpet_fast.data.sources.catalog import read_path
from vpet_fast.errors import VPetError

PETS = {"c0": "cat", "c1": "cat", "d0": "dog", "d1": "dog"}
TRAINING = {key: (label, "train") for key, label in PETS.items()}
UNLABELLED = {"u0": (None, "train"), "u1": (None, "train")}
TESTS = {"c2": ("cat", "test"), "d2": ("dog", "test")}
KEYS = {png(key): key for key in TRAINING | UNLABELLED | TESTS}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def read(tmp_path):
    def read(path, **columns):
        splits = read_path(path, tmp_path / "cache", **columns)
        assert str(tmp_path) not in splits.source + "".join(splits.notes)
        return splits

    return read


def place(root, folders):
    """Write the images whose keys each folder lists, as KEY.png."""
    for folder, keys in folders.items():
        for key in keys.split():
            put(root / folder / f"{key}.png", key)
    return root


def meaning(splits):
    """Each image's class and split, by the key that its content stands for."""
    found = {
        KEYS[Path(image.path).read_bytes()]: ([*splits.classes, None][label], ("train", "val", "test")[part])
        for image, label, part in zip(splits.images.locations, splits.labels, splits.parts, strict=True)
    }
    assert len(found) == len(splits.images)
    return found


def table(path, header, pattern="{}.png", labels=PETS):
    write_csv(path, header.split(","), [(pattern.format(key), label) for key, label in labels.items()])
    return path


@pytest.mark.parametrize(
    "pattern", ["{}", "{}.png", "train_images/{}", "./train_images\\{}.png", "/in/x/{}.png"]
)
def test_kaggles_table_names_the_classes_and_its_test_images_are_unlabelled(root, read, pattern):
    place(root, {"train_images": "c0 c1 d0 d1", "test_images": "u0 u1"})
    file = table(root / "train.csv", "image_id,label", pattern)
    table(root / "sample_submission.csv", "image_id,label", pattern, {"u0": "cat", "u1": "cat"})
    (root / "test.csv").write_text("image_id\nu0\nu1\n")
    assert meaning(read(root)) == TRAINING | UNLABELLED
    assert meaning(read(file)) == TRAINING


def test_training_and_test_images_that_are_numbered_alike(root, read):
    for folder, keys in {"train/train": PETS, "test/test": TESTS}.items():
        for number, key in enumerate(keys):
            put(root / folder / f"{number}.jpg", key)
    table(root / "trainLabels.csv", "id,label", "{}", dict(enumerate(PETS.values())))
    table(root / "test_labels.csv", "id,label", "{}", {0: "cat", 1: "dog"})
    assert meaning(read(root)) == TRAINING | TESTS


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("top", ["", "data/train"])
def test_hugging_faces_metadata_overrules_the_folders(root, read, suffix, top):
    place(root / top, {"batch1": "c0 d0 u0", "batch2": "c1 d1 u1"})
    rows = [{"file_name": f"batch{int(key[1]) + 1}/{key}.png", "label": pet} for key, pet in PETS.items()]
    file = root / top / f"metadata.{suffix}"
    if suffix == "csv":
        write_csv(file, rows[0], (row.values() for row in rows))
    elif suffix == "jsonl":
        file.write_text("\n".join(map(json.dumps, rows)))
    else:
        pq.write_table(pa.Table.from_pylist(rows), file)
    assert meaning(read(root)) == TRAINING | UNLABELLED
    table(
        place(root, {"test": "c2 d2"}) / "test/metadata.csv",
        "file_name,label",
        labels={"c2": "cat", "d2": "dog"},
    )
    assert meaning(read(root)) == TRAINING | UNLABELLED | TESTS


@pytest.mark.parametrize("export", ["csv", "json", "json-min"])
@pytest.mark.parametrize(
    "address",
    [
        "/data/upload/3/0a1b2c3d-my_{}_1.png",
        "/data/local-files/?d=x/photos/my%20{}%20(1).png",
        "s3://bucket/my%20{}%20(1).png?v=2",
    ],
)
def test_label_studios_exports(root, read, export, address):
    for key in TRAINING | UNLABELLED:
        put(root / f"photos/my {key} (1).png", key)
    rows = [{"id": n, "image": address.format(k), "choice": PETS.get(k)} for n, k in enumerate([*PETS, "u0"])]

    def task(row):
        result = [{"from_name": "pet", "type": "choices", "value": {"choices": [row["choice"] or "cat"]}}]
        annotation = {"result": result, "was_cancelled": not row["choice"]}
        return {"data": {"image": row["image"]}, "annotations": [annotation], "predictions": [annotation]}

    if export == "csv":
        write_csv(root / "project-3.csv", rows[0], (row.values() for row in rows))
    else:
        (root / "project-3.json").write_text(json.dumps([*map(task, rows)] if export == "json" else rows))
    assert meaning(read(root)) == TRAINING | UNLABELLED


def test_annotators_who_disagree_are_not_resolved_silently(root, read):
    annotations = [
        {"result": [{"from_name": "label", "value": {"choices": [pet]}}]} for pet in ("cat", "dog")
    ]
    tasks = [{"data": {"image": "c0.png"}, "annotations": annotations}]
    (place(root, {".": "c0"}) / "export.json").write_text(json.dumps(tasks))
    with pytest.raises(VPetError, match=r"item 1: 'c0\.png' has several labels"):
        read(root)


@pytest.mark.parametrize("seed", range(12))
def test_labels_csv_beside_any_tree_of_images(root, read, seed):
    draw = random.Random(seed)
    rows, expected = [], TRAINING | UNLABELLED | TESTS
    for number, (key, (label, split)) in enumerate(expected.items()):
        folders = draw.choices(
            ["2023", "a b", "=x", "é", "test_tube", os.fsdecode(b"\xe9")], k=draw.randrange(3)
        )
        path = put(root.joinpath(*folders, f"{number}{draw.choice(['', ',', chr(10), '.x'])}.png"), key)
        if label or draw.random() < 0.5:
            rows.append((draw.choice([path, path.relative_to(root)]), label, split.replace("train", "")))
    write_csv(root / "labels.csv", ["path", "label", "split"], draw.sample(rows, len(rows)))
    assert meaning(read(root)) == expected


def test_a_table_adds_to_labeled_folders_but_may_not_contradict_them(root, read):
    place(root, {"labeled/cat": "c0", "labeled/dog": "d0", "unlabeled": "c1 d1 u0 u1", "test/cat": "c2"})
    table(root / "labels.csv", "path,label", "unlabeled/{}.png", {"c1": "cat", "d1": "dog"})
    write_csv(root / "guess.csv", ["path", "label", "confidence"], [("unlabeled/u0.png", "cat", 0.5)])
    splits = read(root)
    assert meaning(splits) == TRAINING | UNLABELLED | {"c2": ("cat", "test")}
    assert "guess.csv (it holds a model's guesses)" in splits.notes[-1]
    table(root / "labels.csv", "path,label", "labeled/{}.png", {"cat/c0": "dog", "dog/d0": "cat"})
    with pytest.raises(VPetError, match=r"is 'cat' by its folder but 'dog' in labels\.csv; .*--label-column"):
        read(root)
    assert meaning(read(root, label_column="label"))["c0"] == ("dog", "train")


def test_class_folders_keep_their_meaning_beside_tables_that_say_nothing_else(root, read):
    place(root, {"cat": "c0 c1", "dog": "d0 d1"})
    (root / "results.json").write_text('{"format": 1, "notes": ["c0.png is odd"]}')
    (root / "prices.csv").write_bytes("café;3\n".encode("cp1252"))
    table(root / "index.csv", "photo,kind")
    assert meaning(read(root)) == TRAINING
    table(root / "train.csv", "file,label", labels={key: int(pet == "cat") for key, pet in PETS.items()})
    assert meaning(read(root)) == TRAINING
    table(root / "train.csv", "file,label", labels={"c0": "cat", "d0": "dog"})
    with pytest.raises(VPetError, match=r"2 images have a class by their folder but no label in train\.csv"):
        read(root)


def test_an_unknown_header_lists_its_columns_and_options_name_two(root, read):
    place(root, {"batch1": "c0 d0 u0", "batch2": "c1 d1 u1"})
    file = table(root / "sheet.csv", "Foto,Art")
    for path in (root, file):
        with pytest.raises(VPetError, match="found 'Foto', 'Art': name the two to use with --path-column"):
            read(path)
    assert meaning(read(root, path_column="Foto", label_column="Art")) == TRAINING | UNLABELLED
    with pytest.raises(VPetError, match="'Foto' and 'Sorte'; found"):
        read(root, path_column="Foto", label_column="Sorte")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels.csv", b"path,label\nc0,cat\n", r"line 2: 'c0' could be any of a/c0\.png, b/c0\.png"),
        ("labels.csv", b"path,label\nx.png,cat\n", "'path' names no image .* If the folders are the classes"),
        ("labels.csv", b"path,label\na/c0.png,cat\na/c0.png,dog\n", "several labels: 'cat' in .* line 2"),
        ("sheet.csv", b"path,label\na/c0.png,caf\xe9\n", "not UTF-8"),
        ("sheet.csv", b"id,photo,label\n1,d0.png,dog\n2,d1.png,dog\n", "found 'id', 'photo', 'label'"),
        ("sheet.csv", b"a/c0.png,cat\nd0.png,dog\nd1.png,cow\n", "needs a header row"),
        ("labels.json", b'[{"path": "a/c0.png", ', "not valid JSON"),
        ("labels.json", b'{"a/c0.png": "cat", ', "not valid JSON"),
        ("labels.json", rb'{"a/c0.png": "cat", "\ud800.png": "dog"}', "cannot be a file's name"),
        ("labels.xlsx", b"PK", "spreadsheet: save it as CSV"),
    ],
)
def test_a_label_table_that_cannot_be_used_does_not_leave_the_folders_as_classes(
    root, read, name, content, message
):
    (place(root, {"a": "c0 d0", "b": "c0 d1"}) / name).write_bytes(content)
    with pytest.raises(VPetError, match=message):
        read(root)


def test_a_missing_image_is_not_replaced_by_its_namesake(root, read):
    place(root, {".": "c0 d0", "other": "c1"})
    splits = read(table(root / "a.csv", "path,label", labels={"c0": "cat", "c1": "cat", "d0": "dog"}))
    assert sorted(image.path for image in splits.images.locations)[1] == str(root / "c1.png")


@pytest.mark.parametrize(
    "folders",
    [
        {"cat": "c0 c1", "dog": "d0 d1", "_unlabeled": "u0 u1"},
        {"train/cat": "c0 c1", "train/dog": "d0 d1", "train/Unlabeled": "u0 u1"},
        {"labeled/cat": "c0 c1", "labeled/dog": "d0 d1", "unlabelled_images": "u0", "unlabeled": "u1"},
    ],
)
def test_a_folder_of_unlabelled_images_is_not_a_class(root, read, folders):
    assert meaning(read(place(root, folders))) == TRAINING | UNLABELLED


@pytest.mark.parametrize(
    ("train", "test"), [("seg_train", "seg_test"), ("Training Set", "test"), (".", "test")]
)
def test_folders_of_splits_are_not_classes(root, read, train, test):
    place(root, {f"{train}/cat": "c0 c1", f"{train}/dog": "d0 d1", f"{test}/cat": "c2", f"{test}/dog": "d2"})
    assert meaning(read(root)) == TRAINING | TESTS


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ("0 1 -1", "0 1"),
        ("0.0 1.0 -1.0", "0.0 1.0"),
        ("a b Unlabeled", "a b"),
        ("-1 1 1", "-1 1"),
        ("-1 0 -2", "-1 -2 0"),
        ("a b -1", None),
        ("1 2 -1", None),
    ],
)
def test_minus_one_means_unlabelled_only_beside_labels_from_zero(root, read, labels, classes):
    place(root, {".": "c0 d0 u0"})
    file = table(
        root / "a.csv", "path,label", labels=dict(zip(["c0", "d0", "u0"], labels.split(), strict=True))
    )
    if classes is None:
        with pytest.raises(VPetError, match="-1 could be a class or mean unlabelled"):
            read(file)
    else:
        assert read(file).classes == tuple(classes.split())


def test_nothing_vanishes_unsaid(root, read):
    place(root, {"labeled/cat": "c0", "labeled/dog/pug": "d0", "labeled/.22 calibre": "c1", "extra": "u0"})
    (root / "labeled/fox").mkdir()
    (root / "labeled/.empty").mkdir()
    for name in ("labeled/cat/scan.dcm", "labeled/cat/noise", "more.zip", "README.md"):
        (root / name).touch()
    assert sorted(read(root).notes) == [
        "No images, so not a class: labeled/fox.",
        "Not used: labeled/.22 calibre (the name starts with a dot: rename it to use its images).",
        "Not used: labeled/cat/noise (not named like an image).",
        "Not used: labeled/cat/scan.dcm (DICOM file: convert to PNG or TIFF).",
        "Not used: more.zip (zip archive: unpack it first).",
        "Outside the layout, so not used: extra/.",
        "The classes are the top folders (labeled/dog), not the folders inside them.",
    ]


@pytest.mark.parametrize(
    "counts",
    [
        {".": 5},
        {"images": 5},
        {"unlabeled": 5},
        {"train_images": 3, "test_images": 2},
        {"train": 3, "val": 2},
    ],
)
def test_a_folder_without_labels_says_how_many_images_it_has(root, read, counts):
    with pytest.raises(VPetError, match="has 5 images, no labels"):
        read(fill(root, counts))


def test_what_is_no_data_set_is_named_for_what_it_is(root, read):
    for pet in ("cat", "dog"):
        put(root / pet / "scan.dcm", pet)
    table(root / "train.csv", "id,label", "{}", {"scan": "cat"})
    with pytest.raises(VPetError, match=r"cat/scan\.dcm, dog/scan\.dcm \(DICOM"):
        read(root)
    with pytest.raises(VPetError, match="zip archive: unpack it first"):
        read(shutil.make_archive(root, "zip", root))
    with pytest.raises(VPetError, match="is one image"):
        read(put(root / "a.mpo", 0))


def test_a_text_list_that_contradicts_the_folders_stops_until_it_has_a_header(root, read):
    place(root, {"batch1": "c0 d0", "batch2": "c1 d1"})
    lines = "".join(f"batch{int(key[1]) + 1}/{key}.png {label}\n" for key, label in PETS.items())
    (root / "labels.txt").write_text(lines)
    with pytest.raises(VPetError, match=r"labels\.txt needs a header row.*If the folders are the classes"):
        read(root)
    (root / "labels.txt").write_text(f"path label\n{lines}")
    assert meaning(read(root)) == TRAINING


@pytest.mark.parametrize(
    "text", ["cat\nsled dog\n", "cat/c0.png\n", "cat/c0.png 0\ncat/c1.png 0\ndog/d0.png 1\ndog/d1.png 1"]
)
def test_a_text_list_that_adds_nothing_leaves_the_class_folders_alone(root, read, text):
    (place(root, {"cat": "c0 c1", "dog": "d0 d1"}) / "labels.txt").write_text(text)
    assert meaning(read(root)) == TRAINING


def test_a_split_with_an_unknown_name_does_not_become_a_class(root, read):
    place(root, {"trainval/cat": "c0 c1", "trainval/dog": "d0 d1", "test/cat": "c2", "test/dog": "d2"})
    with pytest.raises(VPetError, match=r"could be trainval and test, or .*\(cat, dog\)"):
        read(root)
    (root / "trainval").rename(root / "train")
    assert meaning(read(root)) == TRAINING | TESTS


def test_a_split_folder_that_was_unpacked_into_itself_is_named(root, read):
    place(root, {"train/train/cat": "c0", "train/train/dog": "d0", "test/test/cat": "c2"})
    with pytest.raises(VPetError, match=r"all its labelled images are in .*train.train; if"):
        read(root)


def test_a_label_that_is_also_spelled_as_a_float_stops(root, read):
    place(root, {".": "c0 c1 d0 d1"})
    with pytest.raises(VPetError, match=r"'0' and '0\.0' could be one class or two"):
        read(table(root / "t.csv", "path,label", labels={"c0": "0", "c1": "0.0", "d0": "1", "d1": "1"}))


def test_placeholders_are_not_taken_for_test_labels(root, read):
    withheld = [f"t{number}" for number in range(5)]
    place(root, {"train": "c0 c1 d0 d1", "test": " ".join(withheld)})
    table(root / "train.csv", "id,label", labels={key: int(pet == "dog") for key, pet in PETS.items()})
    table(root / "test.csv", "id,label", labels=dict.fromkeys(withheld, 0))
    with pytest.raises(VPetError, match="all 5 test images have the label '0'"):
        read(root)
    table(root / "test.csv", "id,label", labels=dict.fromkeys(withheld, -1))
    assert sorted(read(root).labels) == [-1] * 5 + [0, 0, 1, 1]


def test_a_table_with_unknown_columns_stops_although_it_is_sorted_by_class(root, read, monkeypatch):
    monkeypatch.setattr(discovery, "SAMPLE_ROWS", 8)
    labels = {f"batch{n % 2}/{n}": "cat" if n < 8 else "dog" for n in range(16)}
    table(place(root, {".": " ".join(labels)}) / "animals.csv", "photo,species", labels=labels)
    with pytest.raises(VPetError, match="found 'photo', 'species'"):
        read(root)
