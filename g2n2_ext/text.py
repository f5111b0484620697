"""Names that come from users' files, on their way to a terminal or a picture."""


def printable(value: object) -> str:
    """As it is, unless it is empty or has control characters: then quoted and escaped."""
    text = str(value)
    return text if text and text.isprintable() else repr(text)
