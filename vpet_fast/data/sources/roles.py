"""The names by which folders, files and table cells say which split their images are in."""

import re
from functools import lru_cache

from vpet_fast.data.splits import TEST, TRAIN, VALIDATION

ROLES = {
    **dict.fromkeys(("labeled", "labelled", "train", "training"), "labeled"),
    **dict.fromkeys(("unlabeled", "unlabelled"), "unlabeled"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
PARTS = {"labeled": TRAIN, "unlabeled": TRAIN, "validation": VALIDATION, "test": TEST}
# These words add nothing to a split's name, so `train_images` is a split and `train_station` is not.
_FILLER = re.compile(r"(images?|imgs?|photos?|files|data|(data)?set|split|labels?| )*")


def parse_name(name: str) -> tuple[str | None, str]:
    """The role of the one split that `name` mentions, or None, and the words of `name` besides it."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    roles = {ROLES[word] for word in words if word in ROLES}
    return roles.pop() if len(roles) == 1 else None, " ".join(word for word in words if word not in ROLES)


@lru_cache(maxsize=4096)
def role_of(name: str) -> str | None:
    """The role of a `name` that says nothing else, such as `Test`, `_unlabeled` or `train_images`."""
    role, rest = parse_name(name)
    return ROLES.get(name.lower()) or (role if _FILLER.fullmatch(rest) else None)
