"""TRL ships the chat templates of many published models, and its own rewritings of them."""

import importlib.util
import os
from pathlib import Path


def read_templates() -> dict[str, str]:
    """The published ones, by name. There are none if TRL is not installed.

    TONIC_TEMPLATES names a folder of more, such as llama.cpp's models/templates.
    """
    package = importlib.util.find_spec("trl")
    paths = sorted(Path(package.origin).parent.rglob("*.jinja")) if package and package.origin else []
    if "TONIC_TEMPLATES" in os.environ:
        paths += sorted(Path(os.environ["TONIC_TEMPLATES"]).glob("*.jinja"))
    return {path.stem: path.read_bytes().decode() for path in paths if not path.stem.endswith("_training")}
