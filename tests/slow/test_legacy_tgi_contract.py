from tests.suites.tgi import TgiContract


class TestTgi3(TgiContract):
    version = "3.3.7"
