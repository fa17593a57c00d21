import re
import types
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import vpet_fast
from vpet_fast.jobs.fingerprint import fingerprint
from vpet_fast.objectives import OBJECTIVES
from vpet_fast.tuners import TUNERS


def execute(code):
    module = types.ModuleType("mine")
    exec(code, vars(module))
    return module


def test_the_documented_examples_run_and_an_edit_retrains(
    tmp_path, monkeypatch, tiny_settings, class_folders
):
    page = (Path(__file__).parents[1] / "docs" / "extending.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    tiny = partial(vpet_fast.sweep, class_folders, shots=5, progress=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(vpet_fast, "sweep", lambda _, **given: tiny(**given | tiny_settings), raising=False)
    with mock.patch.dict(TUNERS), mock.patch.dict(OBJECTIVES):
        first, again, edited = (execute(text).result for text in (code, code, code.replace("0.01", "0.02")))
    assert first["accuracy"]["labeled-only"] > 90 and first["accuracy"]["above-average"] > 60
    assert {(trial["peft"], trial["role"]) for trial in first["trials"]} >= {
        ("ia3", "teacher"),
        ("ia3", "ssl"),
    }
    assert again["jobs"]["computed"] == 0
    assert edited["jobs"]["computed"] == 5  # the objective's trial, its scores, and its three passes


CODE = """
SCALE = 2
def helper(x, shift=1): return x + shift
class Base:
    def first(self): return [helper(x) * SCALE for x in (1, 2)]
class Mine(Base):
    width = 3
    def __init__(self, size): self.size = size
method = Mine(4)
"""


@pytest.mark.parametrize(
    "edit", [("= 2", "= 5"), ("x + s", "x - s"), ("=1", "=5"), ("= 3", "= 5"), ("(4)", "(5)")]
)
def test_a_fingerprint_follows_all_that_the_code_uses(edit):
    same, moved, edited = (
        fingerprint(execute(text).method) for text in (CODE, "\n\n" + CODE, CODE.replace(*edit))
    )
    assert same == moved != edited
