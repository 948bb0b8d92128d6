from tests.suites.engine import EngineContract
from tests.suites.tools import ToolContract
from tests.suites.vision import VideoContract, VisionContract


class TestText(EngineContract, ToolContract):
    pass


class TestQwen2VL(VisionContract, VideoContract):
    kind = "qwen2-vl"


class TestLlavaNext(VisionContract):
    kind, name = "llava-next", "llava"
