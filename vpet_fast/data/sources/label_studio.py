"""What is particular to Label Studio's exports: their nested tasks, and the names of uploaded files."""

import re
from typing import Any

# An upload is stored as upload/PROJECT/HASH-NAME, with 8 hexadecimal digits in HASH.
UPLOAD = re.compile(r"(?:^|/)upload/(?:\d+/)?(?:[0-9a-f]{8}-)?(?P<name>[^/]+)\Z")
LOCAL_FILE = re.compile(r"/data/local-files/?\?d=(?P<path>.*)")


def is_task(item: dict[str, Any]) -> bool:
    """True if `item` is a task of the full JSON export. The other exports are flat tables already."""
    return isinstance(item.get("data"), dict)


def answers_of(task: dict[str, Any]) -> dict[str, list[Any]]:
    """The labels that annotators chose for `task`, by the name of each of the project's questions.

    Skipped annotations, drafts and a model's predictions are not labels.
    """
    answers: dict[str, list[Any]] = {}
    for annotation in _objects(task.get("annotations") or task.get("completions")):
        for result in [] if annotation.get("was_cancelled") else _objects(annotation.get("result")):
            if isinstance(value := result.get("value"), dict) and isinstance(value.get("choices"), list):
                answers.setdefault(str(result.get("from_name")), []).extend(value["choices"])
    return answers


def uploaded_name(name: str) -> str:
    """The `name` of a file after an upload, which drops spaces and punctuation from it."""
    return re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))


def _objects(items: Any) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
