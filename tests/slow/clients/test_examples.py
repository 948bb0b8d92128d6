"""Every program in examples/ runs as its first line says."""

import re
import sys

import pytest

from tests.pictures import disc, lossless_clip, scene
from tests.servers import ROOT
from tests.slow.clients.programs import output_of

# The arguments of each, and what it prints. The video model's weights are random.
RUNS = {
    "chat.py": ([], r"Paris"),
    "photo.py": (["disc.jpg", "What colour is the circle?"], r"(?i)\bred\b"),
    "structured_output.py": ([], r"Person\(name='Ada', age=36\)"),
    "tool_loop.py": ([], r'(?s)get_weather\(\{"city": "Paris"\}\).*(sunny|21)'),
    "video.py": (["clip.mkv"], r"\(video read \d{3,} tokens\)"),
}


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_the_example_prints_its_answer(name, client_environment, tmp_path):
    disc("red").save(tmp_path / "disc.jpg")
    (tmp_path / "clip.mkv").write_bytes(lossless_clip([scene(seed) for seed in range(4)], fps=1))
    arguments, expected = RUNS[name]
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    assert re.search(expected, output_of(command, client_environment, cwd=tmp_path))
