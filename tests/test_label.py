"""A labelling session and its server, without a browser."""

import io
import os
import shlex
import shutil
import socket
import threading

import numpy as np
import pytest
from PIL import Image

from image_files import fill, put
from labelling import embedded, write_flat
from vpet_cli.page import create_app, create_server
from vpet_fast import VPetError
from vpet_fast.annotation import background, label_file
from vpet_fast.annotation.session import Session
from vpet_fast.data import open_dataset
from vpet_fast.embedding import Embedder


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(label_file, "QUIET_SECONDS", 0)


@pytest.fixture
def flat(tmp_path, tiny_dino):
    truth = write_flat(tmp_path / "photos")
    return embedded(tmp_path / "photos", tiny_dino), truth


def answer(session, truth, view, **options):
    """Labels a view's images by the `truth`, and returns them as they were shown."""
    images = session.view(view, **options)["images"]
    labels = {image["id"]: truth[image["path"]] for image in images}
    session.labels.give(labels, dict.fromkeys(labels, ""), test=view == "check")
    return images


def give(session, path, label, seen="", test=False):
    row = next(row for row, entry in enumerate(session.pool.entries) if entry.path.endswith(os.sep + path))
    return session.labels.give({row: label}, {row: seen}, test)


def classes(session):
    return {each["name"]: each["labelled"] for each in session.status()["classes"]}


def as_a_sweep_reads(session, cache):
    words = shlex.split(session.command())
    options = dict(zip(words[2::2], words[3::2], strict=True))
    data = open_dataset(options["--dataset"], cache_dir=cache, label_column=options.get("--label-column"))
    names = (os.path.relpath(name, session.pool.folder) for name in data.labeled.names)
    return {name: data.classes[label] for name, label in zip(names, data.labels, strict=True)}, data


def test_the_views_follow_the_labels(flat):
    session, truth = flat
    first = answer(session, truth, "next")
    assert len(first) == 12 and not any(image["guesses"] for image in first)
    sure, unsure = (session.view(name, "bee") for name in ("certain", "uncertain"))
    assert {image["guesses"][0] for image in sure["images"] + unsure["images"]} == {"bee"}
    assert {truth[image["path"]] for image in sure["images"][:10]} == {"bee"}
    assert session.view("uncertain", "bee", start=sure["total"] - 1)["images"] == sure["images"][:1]
    like = session.view("similar", image=first[0]["id"])["images"]
    assert np.mean([truth[image["path"]] == truth[first[0]["path"]] for image in like[:5]]) > 0.5
    assert not {image["id"] for image in first} & {
        image["id"] for image in like + answer(session, truth, "next")
    }

    give(session, path := session.view("certain", "bee")["images"][0]["path"], "cat")
    worst = session.view("wrong")["images"][0]
    assert (worst["path"], worst["label"], worst["guesses"]) == (path, "cat", ["bee"])
    assert path not in [image["path"] for image in session.view("wrong", "ant")["images"]]
    assert {image["label"] for image in session.view("labelled", "cat")["images"]} == {"cat"}


def test_checks_show_no_guess_and_steer_nothing(flat):
    session, truth = flat
    answer(session, truth, "next")
    ids = [image["id"] for image in session.view("check")["images"]]
    guesses = [image["guesses"][0] for image in session.status(ids)["images"]]
    checked = answer(session, truth, "check")
    assert not any(image["guesses"] for image in checked + session.status(ids)["images"])
    right = sum(guess == truth[image["path"]] for guess, image in zip(guesses, checked, strict=True))
    accuracy = session.status()["accuracy"]
    assert (accuracy["right"], accuracy["total"]) == (right, 12)
    assert accuracy["interval"][0] < right / 12 <= accuracy["interval"][1]

    def shown():
        return [
            session.view(name, "ant")["images"] for name in ("next", "certain", "wrong", "similar", "check")
        ]

    before = shown()
    session.labels.give(dict.fromkeys(ids, "owl"), {image["id"]: truth[image["path"]] for image in checked})
    assert shown() == before and session.status()["accuracy"]["right"] == 0
    assert not session.view("similar", image=ids[0])["images"]
    with pytest.raises(VPetError, match="Only checked images have the class 'owl'"):
        session.command()


def test_every_action_can_be_undone(flat):
    session, _ = flat
    labels, file = session.labels, session.labels.file.path
    give(session, "0.png", "ant"), give(session, "1.png", "bee"), give(session, "2.png", "bee", test=True)
    first = session.view("next")["images"][0]["id"]
    for action, expected in [
        (lambda: give(session, "3.png", "  red\u00a0fox "), {"ant": 1, "bee": 1, "red fox": 1}),
        (lambda: give(session, "0.png", "", "ant"), {"ant": 0, "bee": 1}),
        (lambda: labels.rename("ant", "emu"), {"emu": 1, "bee": 1}),
        (lambda: labels.rename("bee", "ant"), {"ant": 2}),
        (lambda: labels.add("owl"), {"ant": 1, "bee": 1, "owl": 0}),
        (lambda: labels.skip([first]), {"ant": 1, "bee": 1}),
    ]:
        before = file.read_text(), session.view("next")
        number = action()
        assert [*classes(session).items()] == [*expected.items()] and session.view("next") != before[1]
        labels.undo(number)
        assert (file.read_text(), session.view("next")) == before


def test_a_second_tab_neither_overwrites_nor_undoes_a_label_unseen(flat):
    session, _ = flat
    mine = give(session, "0.png", "ant")
    with pytest.raises(VPetError, match=r"0\.png has been labelled 'ant' elsewhere"):
        give(session, "0.png", "bee")
    give(session, "0.png", "bee", seen="ant")
    session.labels.undo(mine)
    assert classes(session) == {"bee": 1}


def test_a_name_that_a_sweep_would_misread_is_refused(flat):
    session, _ = flat
    give(session, "0.png", "1")
    for name in (" ", "x" * 201, "a\0b", "\udc80", "Unlabeled", '["a"]', '{"a": 1}', "1.0"):
        with pytest.raises(VPetError):
            give(session, "1.png", name)
        with pytest.raises(VPetError):
            session.labels.rename("1", name) if name != "1.0" else session.labels.add(name)
    assert classes(session) == {"1": 1}


def test_awkward_names_reach_the_sweep_as_text(tmp_path, tiny_dino):
    files = ["=1.png", " a,b.png", "line\nbreak.png", os.fsdecode(b"caf\xe9.png"), "back\\slash.png"]
    labels = dict(zip(files, ["=SUM(A1)", '"a", b', "<b>x</b>", "007", "'=x"], strict=True))
    root = fill(tmp_path / "it's $(a) folder", {".": 6})
    for file in files:
        put(root / file, ascii(file))
    session = embedded(root, tiny_dino)
    for file, label in labels.items():
        give(session, file, label)
    assert as_a_sweep_reads(session, tmp_path)[0] == labels
    assert classes(embedded(root, tiny_dino)) == dict.fromkeys(labels.values(), 1)


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize("top", ["labeled/", ""])
def test_labels_from_folders_stay_and_the_command_trains_on_all(tmp_path, tiny_dino, top, elsewhere):
    root = fill(tmp_path / "set", {f"{top}cat": 1, f"{top}dog": 1, "unlabeled": 8})
    before = sorted(root.rglob("*"))
    session = embedded(root, tiny_dino, labels=tmp_path / "mine.csv" if elsewhere else None)
    give(session, "unlabeled/0.png", "eel"), give(session, "unlabeled/1.png", "cat", test=True)
    labels, data = as_a_sweep_reads(session, tmp_path)
    assert labels == {f"{top}cat/0.png": "cat", f"{top}dog/0.png": "dog", "unlabeled/0.png": "eel"}
    assert (len(data.pool), len(data.test)) == (9, 1)
    if elsewhere:
        assert sorted(root.rglob("*")) == before
    else:
        with pytest.raises(VPetError, match="is 'cat' by its folder"):
            session.labels.rename("cat", "lynx")
        with session.labels.file.path.open("a") as file:
            file.write(f"{top}dog/0.png,eel,\n")
        with pytest.raises(VPetError, match=r"'dog' by its folder but 'eel' in labels\.csv"):
            session.command()


@pytest.mark.parametrize("given", [("a", "b"), ("0", "1"), ("x", "y")])
def test_the_command_does_not_take_batches_for_classes(tmp_path, tiny_dino, given):
    session = embedded(fill(tmp_path / "set", {"a": 4, "b": 4}), tiny_dino)
    give(session, "a/0.png", given[0])
    with pytest.raises(VPetError, match="at least 2 classes"):
        session.command()
    give(session, "b/0.png", given[1])
    assert as_a_sweep_reads(session, tmp_path)[0] == {"a/0.png": given[0], "b/0.png": given[1]}


def test_labelling_starts_before_all_is_embedded(tmp_path, tiny_dino, monkeypatch):
    truth = write_flat(root := tmp_path / "photos")
    (root / "broken.png").write_text("no image")
    monkeypatch.setattr(background, "FIRST_IMAGES", 30)
    call, waiting, go_on = Embedder.__call__, threading.Event(), threading.Event()

    def slow(self, images):
        if len(calls := self.__dict__.setdefault("calls", [])) == 1:
            waiting.set()
            go_on.wait(60)
        calls.append(images)
        return call(self, images)

    monkeypatch.setattr(Embedder, "__call__", slow)
    session = Session(root, preset="instant", backbones=tiny_dino, image_size=16)
    assert waiting.wait(60)
    answer(session, truth, "next")
    early = session.view("next")
    go_on.set()
    assert (early["read"], early["reading"]) == (30, True) and all(
        image["guesses"] for image in early["images"]
    )
    session.embedding.thread.join()
    late = session.view("certain")
    assert (late["read"], late["unreadable"], late["total"]) == (91, 1, 78)
    assert late["images"] == embedded(root, tiny_dino).view("certain")["images"]


def test_without_features_random_images_can_still_be_labelled(tmp_path):
    session = Session(
        fill(tmp_path / "set", {".": 5}), backbones=f"local-dir:{tmp_path}/none", classes="a, b"
    )
    session.embedding.thread.join()
    view = session.view("next")
    assert "none" in view["error"] and len(view["images"]) == 5 and classes(session) == {"a": 0, "b": 0}


def test_only_the_pages_own_requests_are_answered(flat, tmp_path):
    session, _ = flat
    client = create_app(session, "secret").test_client()
    body = {"images": [{"id": 0, "label": "ant", "seen": ""}], "test": False}
    paths = ["/", "/static/page.js", "/status", "/view/next", "/image/0/small"]

    def codes(token="secret", **headers):
        options = {
            "query_string": {"token": token},
            "headers": {k.replace("_", "-"): v for k, v in headers.items()},
        }
        return [client.get(path, **options).status_code for path in paths] + [
            client.post("/label", json=body, **options).status_code
        ]

    refused = [403] * 6
    for token in ("", "secre", "sécret"):
        assert codes(token) == refused
    for host in ("other.test:8000", "localhost.other.test", "other.test"):
        assert codes(Host=host) == refused
    for origin in ("http://other.test", "http://localhost:9", "null"):
        assert codes(Host="localhost:8000", Origin=origin) == refused
    assert codes(Sec_Fetch_Site="same-site") == refused
    assert codes(Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="document") == [200, *refused[1:]]
    assert not classes(session)
    for host in ("localhost:9", "127.0.0.1:9", "[::1]:9", "[::1]"):  # An SSH tunnel may have any port.
        assert codes(Host=host, Origin=f"http://{host}", Sec_Fetch_Site="same-origin") == [200] * 6

    def get(path):
        return client.get(f"{path}{'&' if '?' in path else '?'}token=secret")

    assert Image.open(io.BytesIO(get("/image/0/large").data)).size == (24, 16)
    for path in (
        "/image/90/small",
        "/image/-1/small",
        "/labels.csv",
        "/static/../__init__.py",
        "/status?id=-1",
    ):
        assert get(path).status_code == 404
    for bad in (
        [],
        {"images": [1], "test": True},
        {"images": [{"id": 0, "label": 1, "seen": ""}], "test": True},
    ):
        assert client.post("/label?token=secret", json=bad).status_code == 400
    shutil.copy(session.labels.file.path, session.pool.entries[1].path)  # Only pixels ever leave the server.
    assert get("/image/1/full").status_code == 409 and b"ant" not in get("/image/1/full").data.split()


def test_the_server_is_on_loopback_and_a_bad_start_is_explained(flat, tmp_path):
    session, _ = flat
    server, address = create_server(session, 0)
    assert server.socket.getsockname()[0] == "127.0.0.1" and len(address.partition("token=")[2]) >= 32
    server.close()
    server.task_dispatcher.shutdown()
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(VPetError, match="another --port"):
        create_server(session, taken.getsockname()[1])
    for labels in (tmp_path / "photos/0.png/labels.csv", tmp_path / "labels.xlsx"):
        with pytest.raises(VPetError, match="--labels"):
            Session(tmp_path / "photos", labels=labels)
