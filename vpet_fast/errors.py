"""The one exception that users are meant to see."""


class VPetError(Exception):
    """Bad input or a broken environment. The message names the culprit and the cause."""
