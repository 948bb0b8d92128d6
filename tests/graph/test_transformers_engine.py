from tests.suites.engine import EngineContract
from tests.suites.fields import FieldsContract
from tests.suites.tools import ToolContract
from tests.suites.vision import VideoContract, VisionContract


class TestText(EngineContract, FieldsContract, ToolContract):
    pass


class TestQwen2VL(VisionContract, VideoContract):
    kind = "qwen2-vl"


class TestLlavaNext(VisionContract):
    kind, name = "llava-next", "llava"
