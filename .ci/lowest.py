"""Prints each of the project's dependencies pinned to its lower bound, as a requirements file."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
for requirement in project["dependencies"]:
    assert ">=" in requirement, f"{requirement} has no lower bound"
    print(requirement.replace(">=", "==", 1))
