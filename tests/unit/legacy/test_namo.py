"""Namo V1 is sized, loaded and served. V2 is refused."""

import pytest
import torch

from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import ConfigError
from beamsplit.legacy.namo_geometry import Edges
from beamsplit.legacy.namo_model import Connector
from beamsplit.media.plans import Size, Wish
from beamsplit.settings import ModelSettings
from tests.inprocess import serving
from tests.pictures import asking, image_part, scene
from tests.suites.vision import greedy_text
from tests.tiny_legacy import namo


@pytest.mark.parametrize(
    ("size", "budget", "sized", "tokens"),
    [
        ((480, 640), 4096, (476, 616), 374),
        ((1080, 1920), 4096, (392, 700), 350),
        ((2000, 2000), 4096, (700, 700), 625),
        ((20, 20), 4096, (28, 28), 1),
        ((18, 4096), 4096, (28, 700), 25),
        ((2000, 2000), 110, (280, 280), 100),
    ],
)
def test_images_are_sized_by_namos_rule_within_the_budget(size, budget, sized, tokens):
    plan = Edges(28, 42, 714).image(Size(*size), Wish(budget))
    assert (plan.canvas, plan.tokens) == (sized, tokens)


def test_each_token_is_a_square_of_four_patches_in_reading_order():
    connector, merged = Connector(1, 8), []
    connector.merge.register_forward_pre_hook(lambda _, args: merged.extend(args[0].tolist()))
    connector(torch.arange(8.0).reshape(2, 4, 1))
    assert merged == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_it_serves_text_and_images_of_different_sizes(tmp_path):
    model = {"name": "namo", "source": str(namo(tmp_path / "v1")), "engine": "transformers"}
    one, two = image_part(scene(1, (640, 480))), image_part(scene(2, (60, 90)))
    chats = [asking("Describe.", *parts) for parts in ([], [one], [two], [one, two], [two, one])]
    with serving({"models": [model]}) as endpoint:
        prompt = endpoint.send("/tokenize", {"messages": chats[3]}).json
        replies = [greedy_text(endpoint, "namo", chat) for chat in chats]
        typed = endpoint.chat(messages=asking("<image>", two), max_tokens=1)
    assert "user\n<image>\n<image>\nDescribe.<|im_end|>" in prompt["prompt"]
    assert prompt["media_tokens"] == [374, 6]
    assert len(set(replies)) == len(chats)
    assert typed.status == 200


@pytest.mark.parametrize(
    ("changes", "engine", "reason"),
    [
        ({"vision_config": {"model_type": "siglip2_vision_model"}}, "transformers", "Namo V2"),
        ({"conn_ve_llm_type": "mlp2x_gelu"}, "transformers", "conn_ve_llm_type"),
        ({}, "vllm", "use the transformers engine"),
    ],
)
def test_what_cannot_run_is_refused_with_the_reason(tmp_path, changes, engine, reason):
    source = namo(tmp_path / "model", **changes)
    with pytest.raises(ConfigError, match=reason):
        Checkpoint(ModelSettings(name="m", source=str(source), engine=engine))
