import anthropic
import pytest

from tests.inprocess import serving
from tests.scripted import scripted_model
from tests.support.templates import real_templates, save_byte_model
from tests.tiny import tiny_checkpoint


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    """Real templates, in which a byte is a token. `prompt()` is what a model last read."""
    templates = real_templates()
    source = save_byte_model(tmp_path_factory.mktemp("qwen3"), templates["qwen3"])
    vision = {"source": str(tiny_checkpoint("qwen2.5-vl")), "chat_template": templates["qwen3_6"]}
    models = [
        scripted_model("text", source=source),
        scripted_model("short", source=source, engine_args={"max_model_len": 4000}),
        scripted_model(
            "vision", **vision, media={"max_images": 8}, engine_args={"max_model_len": 2000}
        ),
    ]
    with serving({"models": models}) as server:

        def prompt(model="text"):
            ids = server.backend.generations[-1].token_ids
            return server.backend.checkpoint(model).tokenizer.decode(list(ids))

        server.prompt = prompt
        server.claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        yield server
