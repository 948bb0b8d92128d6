from tests.suites.engine import EngineContract
from tests.suites.tools import ToolContract
from tests.suites.vision import VideoContract, VisionContract


class TestText(EngineContract, ToolContract):
    pass


class TestQwen2VL(VisionContract, VideoContract):
    kind = "qwen2-vl"


class TestLlavaNext(VisionContract):
    kind, name = "llava-next", "llava"


def test_usage_reports_what_the_prefix_cache_saved(endpoint):
    def usage(**fields):
        messages = [{"role": "user", "content": "A prompt that no other test sends. " * 60}]
        return endpoint.chat(model="text", messages=messages, max_tokens=2, **fields).json["usage"]

    assert usage()["prompt_tokens_details"]["cached_tokens"] < 128
    again = usage(n=2)
    assert 256 <= again["prompt_tokens_details"]["cached_tokens"] <= again["prompt_tokens"]
