"""Names that come from users' files, on their way to a terminal, a picture or a spreadsheet."""


def printable(value: object) -> str:
    """As it is, unless it is empty or has control characters: then quoted and escaped."""
    text = str(value)
    return text if text and text.isprintable() else repr(text)


def one_line(message: object) -> str:
    """A message that may quote users' text, on one line and with its control characters escaped."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(str(message).split()))


def spreadsheet_text(value: object) -> str:
    """`printable`, with an apostrophe before text that a spreadsheet would run as a formula."""
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
