"""Refuse a command whose optional packages are missing, before it starts any work."""

from importlib.util import find_spec

from hvtrain.errors import InputError


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise InputError(
            f"This command needs {', '.join(missing)}. In hvtrain's source folder, run: "
            f"pip install '.[{extra}]'"
        )
