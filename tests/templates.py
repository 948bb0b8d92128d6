"""Real chat templates, read from the trl wheel that the Makefile installs."""

from functools import cache
from importlib.metadata import distribution
from pathlib import Path


@cache
def real_templates():
    """Each template's source by its name, without those that trl rewrote for training."""
    folder = Path(distribution("trl").locate_file("trl/chat_templates"))
    paths = sorted(folder.glob("*.jinja"))
    return {path.stem: path.read_text("utf-8") for path in paths if "training" not in path.stem}
