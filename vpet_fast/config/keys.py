"""The digests that key the cache and identify runs."""

import dataclasses
import hashlib
import json
from typing import Any


def set_fields(instance: Any) -> dict[str, Any]:
    """A dataclass's fields that are not None, so that a new optional field changes no existing key."""
    values = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    return {name: value for name, value in values.items() if value is not None}


def digest(*parts: Any) -> str:
    """A key for JSON values, dataclasses of them, and objects that have a `digest` of their own."""

    def plain(value: Any) -> Any:
        return value.digest if hasattr(value, "digest") else set_fields(value)

    return hashlib.sha256(json.dumps(parts, default=plain, sort_keys=True).encode()).hexdigest()[:32]
