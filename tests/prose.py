"""English text to train on, which needs no download and does not change with the manual."""

from pydoc_data.topics import topics


def prose():
    """Some 20,000 letters of Python's language reference, from the standard library."""
    return "\n".join(topics[name] for name in ("execmodel", "objects", "import"))
