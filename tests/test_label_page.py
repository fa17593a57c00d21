"""The labelling page in Chromium: from no labels to a trained run, by keyboard alone."""

import csv
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect, sync_playwright

from labelling import write_flat
from vpet_cli.main import main

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
MARKUP = "cat <img src=x onerror=alert(1)>"
expect.set_options(timeout=60_000)


@pytest.fixture
def served(tmp_path, tiny_dino):
    """The running command, its address, and each image's class."""
    truth = write_flat(tmp_path / "photos")
    options = ["--preset", "instant", "--backbones", tiny_dino, "--image-size", "16"]
    command = [sys.executable, "-m", "vpet_cli", "label", tmp_path / "photos", *options]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            yield process, re.search(r"http\S+", process.stdout.readline())[0], truth
        finally:
            process.kill()


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(60_000)
        yield page


def test_from_no_labels_to_a_trained_run_by_keyboard(served, page, tmp_path):
    process, address, truth = served
    file, requests, errors, keys = tmp_path / "photos/labels.csv", [], [], {}
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(address)

    def settle():
        page.wait_for_selector("body:not(:has(.saving)) main[aria-busy=false] .current")
        expect(page.locator("#saved")).not_to_have_text("Saving…")

    def press(*sequence):
        """Presses the named keys, and types any other text."""
        for key in sequence:
            (page.keyboard.press if key[0].isupper() else page.keyboard.type)(key)
        settle()

    def saved(split=""):
        with file.open(newline="") as stream:
            return {row["path"]: row["label"] for row in csv.DictReader(stream) if row["split"] == split}

    def answer():
        """Types a class that is new, and presses the key of any other."""
        name = truth[path := page.inner_text("#path")]
        press(*[keys[name]] if name in keys else [name, "Enter"])
        keys.setdefault(name, str(len(keys) + 1))
        return path

    settle()
    first = [answer() for _ in range(12)]
    assert saved() == {path: truth[path] for path in first}
    expect(page.locator("#grid .caption", has_text="?")).to_have_count(12)  # New images follow, with guesses.
    assert page.eval_on_selector("#picture img", "image => getComputedStyle(image).objectFit") == "contain"

    path, guess = page.inner_text("#path"), page.inner_text("#guesses .first .name")
    press("Space")
    assert page.inner_text("#path") != path
    press("Backspace")
    press("Enter")
    assert f"{saved()[path]}?" == guess
    press("Backspace")
    assert len(saved()) == 12 and page.inner_text("#path") == path

    older = file.read_text()
    press("Alt+s")
    press("Shift+Enter")
    file.write_text(older)  # as a spreadsheet would that had it open
    expect(page.locator("#alert")).to_contain_text("20 newer rows put back")
    assert len(saved()) == 32

    press("Escape", "Alt+m")
    press("Shift+ArrowRight", "wasp", "Enter")
    assert [*saved().values()].count("wasp") == 2
    for new, old in (("bee", "wasp"), (MARKUP, "cat")):
        page.keyboard.press("Alt+r")
        page.keyboard.type(old)
        page.keyboard.press("Tab")
        press(new, "Enter")
    assert sorted(page.locator("#classes .name").all_inner_texts()) == ["ant", "bee", MARKUP]
    assert set(saved().values()) == {"ant", "bee", MARKUP}

    press("Alt+c")
    assert not page.locator("#guesses button").count() and "?" not in page.inner_text("#grid")
    checked = [answer() for _ in range(8)]
    assert [*saved("test")] == checked
    expect(page.locator("#accuracy")).to_contain_text("right on 8 checked images (95% interval")

    page.keyboard.press("Alt+t")
    expect(page.locator("#command")).to_contain_text("vpet-fast sweep")
    command = page.inner_text("#command")
    process.send_signal(signal.SIGINT)
    assert command in process.stdout.read() and process.wait() == 0
    press("Escape", "1")
    expect(page.locator("#saved")).to_have_text("Not saved")
    assert page.locator("#grid .labelled").count() == 8
    assert not errors and all(url.startswith(address.partition("?")[0]) for url in requests)

    result = CliRunner().invoke(main, [*shlex.split(command)[1:], "--out", str(tmp_path / "run"), "--json"])
    results = json.loads(result.stdout)
    assert [results["dataset"]["images"][split] for split in ("labeled", "pool", "test")] == [34, 82, 8]
    assert results["accuracy"]["v-pet"] >= 75
