"""Packaged recipes: each a folder with a `config.toml` and the files that it names."""

from pathlib import Path

from tidemill.core.errors import InputError, listing, quote


def folder(name: str) -> Path:
    recipes = {config.parent.name: config.parent for config in sorted(Path(__file__).parent.glob("*/config.toml"))}
    if name not in recipes:
        raise InputError(f"No recipe {quote(name)}. There are {listing(recipes)}.")
    return recipes[name]
