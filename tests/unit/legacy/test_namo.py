"""Namo V1 is sized, loaded and served. V2 is refused."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.transformers.loading import load_model
from beamsplit.engines.transformers.spec import TransformersArgs
from beamsplit.errors import ConfigError
from beamsplit.legacy.namo_geometry import Edges
from beamsplit.media.plans import Bounds, Size
from beamsplit.settings import ModelSettings
from tests.inprocess import serving
from tests.pictures import asking, image_part, scene
from tests.suites.vision import greedy_text
from tests.support.direct import engine_for, picture, request, together, words
from tests.support.tiny_legacy import namo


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
    plan = Edges(28, 42, 714).image(Size(*size), Bounds(budget))
    assert (plan.canvas, plan.tokens) == (sized, tokens)


def described_features(weights, image):
    """Namo's tower and connector as formulas, on the original weights, for 2 by 4 patches."""

    def weight(ending):
        (found,) = (tensor for name, tensor in weights.items() if name.endswith(ending))
        return found

    def linear(x, name):
        return x @ weight(f"{name}.weight").T

    def norm(x, name):
        return F.rms_norm(x, [32], weight(f"{name}.weight"), 1e-5)

    x = F.conv2d(image, weight("patchifier.proj.weight"), weight("patchifier.proj.bias"), 14)
    rates = 10000 ** -(torch.arange(8) / 8)
    column, row = (torch.arange(8) % 4).outer(rates), (torch.arange(8) // 4).outer(rates)
    x = norm(x[0].flatten(1).T, "patchifier.norm")
    x = x + torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], 1)
    for block in ("blocks.0", "blocks.1"):
        fused = linear(norm(x, f"{block}.norm_1"), f"{block}.attn.qkv")
        attended = F.scaled_dot_product_attention(*fused.view(8, 3, 2, 16).permute(1, 2, 0, 3))
        x = x + linear(attended.transpose(0, 1).flatten(1), f"{block}.attn.proj")
        y = norm(x, f"{block}.norm_2")
        y = F.silu(linear(y, f"{block}.mlp.fc1")) * linear(y, f"{block}.mlp.fc3")
        x = x + linear(y, f"{block}.mlp.fc2")
    x = linear(x[torch.tensor([[0, 1, 4, 5], [2, 3, 6, 7]])].flatten(1), "linear_proj")
    x = F.gelu(F.layer_norm(x, [64], weight("norm1.weight"), weight("norm1.bias")))
    x = F.silu(linear(x, "linear_proj.gate_proj")) * linear(x, "dense_h_to_4h")
    return linear(x, "dense_4h_to_h")


@torch.no_grad()
def test_the_language_model_is_given_the_features_that_namo_computes(tmp_path):
    source, image = namo(tmp_path / "v1"), torch.linspace(-40, 40, 4704).sin().view(1, 3, 28, 56)
    settings = ModelSettings(name="m", source=str(source), engine="transformers")
    model = load_model(Checkpoint(settings), TransformersArgs(device="cpu"))
    ids = torch.tensor([[7, *[model.config.image_token_id] * 2, 8]])
    given = model(ids, [image], output_hidden_states=True).hidden_states[0][0, 1:3]
    expected = described_features(load_file(source / "model.safetensors"), image)
    torch.testing.assert_close(given, expected, atol=1e-5, rtol=1e-4)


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


async def test_it_replies_alike_with_and_without_batching(tmp_path, monkeypatch):
    """`generate` cannot pass Namo its images, so the plain path is the reference."""
    source = namo(tmp_path / "namo")
    batched = engine_for(source)
    monkeypatch.setattr("beamsplit.engines.transformers.engine.find_obstacle", lambda _: "a test")
    plain = engine_for(source)
    wide = replace(picture(1, (84, 56)), tokens=6)
    square = replace(picture(2, (56, 56)), tokens=4)
    history = [words(0, 5), wide, words(1, 3)]
    turns = [request(plain, *history), request(plain, *history, square, words(2, 3))]
    ours, expected = await together(batched, turns), await together(plain, turns)
    assert [made.token_ids for made in ours] == [made.token_ids for made in expected]
    assert [made.cached_tokens for made in (*ours, *expected)] == [0, 11, 0, 0]
