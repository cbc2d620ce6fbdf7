"""Print lines that may hold the user's text, so that none of it acts on the terminal."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(*lines: str, is_error: bool = False) -> None:
    """In one write, because mpirun puts its prefix before each."""
    stream = sys.stderr if is_error else sys.stdout
    text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], "".join(f"{line}\n" for line in lines))
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()
