"""The one exception that users are meant to see, and the check for a path that raises it."""

from pathlib import Path


class VPetError(Exception):
    """Bad input or a broken environment. The message names the culprit and the cause."""


def exists(path: Path) -> bool:
    """Whether `path` exists. If the system cannot tell, this raises, where pathlib would answer no."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    except OSError as error:
        raise VPetError(f"cannot read {path}: {error.strerror}") from error
    return True
