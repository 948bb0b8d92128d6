from tests.suites.tgi import TgiContract


class TestTgi2(TgiContract):
    version = "2.0.4"
