"""The `beamsplit` command as a new user meets it: installed elsewhere, and when things go wrong."""

import os
import shutil
import subprocess

import pytest

from tests.pictures import asking, disc, image_part
from tests.servers import BIN, ROOT, beamsplit_serve, free_port, started
from tests.support.downloads import SMOLLM, downloaded
from tests.tiny import tiny_checkpoint

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def run(*command, **options):
    subprocess.run([str(word) for word in command], check=True, **options)


def installed(folder, requirement):
    """The command, in a new environment that holds only the package and what it declares."""
    uv, python = BIN / "uv", folder / "venv" / "bin" / "python"
    run(uv, "venv", "-q", "--python", BIN / "python", folder / "venv")
    pins = ROOT / "requirements" / "dev.txt"
    run(uv, "pip", "install", "-q", "--compile-bytecode", "-p", python, "-c", pins, requirement)
    return python.with_name("beamsplit")


def test_from_a_wheel_the_embedded_default_answers_about_text_and_a_photo(tmp_path):
    run(BIN / "uv", "build", "-q", "--wheel", "-o", tmp_path, ROOT)
    command = installed(tmp_path, next(tmp_path.glob("*.whl")))
    run(command, "download", cwd=tmp_path)
    photo = asking("What colour is the circle?", image_part(disc("red"), "JPEG"))
    with beamsplit_serve(command=command, cwd=tmp_path, PYTHONPATH="") as server:
        for model, messages, answer in (("text", QUESTION, "paris"), ("vision", photo, "red")):
            request = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 16}
            whole = server.client.chat.completions.create(**request).choices[0].message.content
            chunks = server.client.chat.completions.create(**request, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
            assert answer in whole.lower()
        assert server.send("/playground").status == 200
        assert server.process.interrupt() == []


def test_from_a_git_url_one_model_answers(tmp_path):
    command = installed(tmp_path, f"beamsplit @ git+file://{ROOT}")
    flags = ["--model", downloaded(SMOLLM)]
    with beamsplit_serve(*flags, command=command, cwd=tmp_path, PYTHONPATH="") as server:
        assert "Paris" in server.chat(model="any", messages=QUESTION, temperature=0).text


def failure(*flags, **variables):
    with started(
        [BIN / "beamsplit", "serve", "--port", free_port(), *flags], **variables
    ) as server:
        assert server.popen.wait(300) == 1
        return server.output.strip().splitlines()[-1]


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="this machine has GPUs")
def test_too_few_gpus_is_said_with_the_fix():
    last = failure("--config", ROOT / "serve_config.yaml", "--engine", "transformers")
    assert "needs 3, has 0" in last
    assert "examples/one_gpu.yaml" in last


def test_a_model_that_cannot_load_stops_the_command_with_the_cause(tmp_path):
    broken = shutil.copytree(tiny_checkpoint("text"), tmp_path / "broken")
    os.truncate(broken / "model.safetensors", 100)
    assert "'broken' failed to start: SafetensorError" in failure("--model", broken)
