"""The engine contract, and forced calls, on one version of the fake TGI with SmolLM2 behind it."""

import re

import pytest

from beamsplit.capabilities import engine_spec
from tests.inprocess import serving
from tests.suites.engine import EngineContract
from tests.suites.tools import GREEDY, WEATHER, Forecast
from tests.support.fake_tgi import fake_tgi, tgi_model


class TgiContract(EngineContract):
    version = None
    unsupported = engine_spec("tgi").unsupported

    @pytest.fixture(scope="class")
    @classmethod
    def tgi(cls):
        with fake_tgi(cls.version) as tgi:
            yield tgi

    @pytest.fixture(scope="class")
    @classmethod
    def endpoint(cls, tgi):
        with serving({"models": [tgi_model(tgi)]}) as endpoint:
            yield endpoint

    @pytest.fixture(autouse=True)
    def _no_reply_outlives_its_test(self, tgi):
        yield
        tgi.drop_replies()

    def test_a_schema_is_followed(self, endpoint):
        reply = endpoint.client.chat.completions.parse(
            messages=WEATHER, response_format=Forecast, **GREEDY
        )
        assert isinstance(reply.choices[0].message.parsed, Forecast)

    def test_a_pattern_is_followed(self, text):
        assert re.fullmatch(r"\d{3}-(sun|rain)", text(WEATHER, regex=r"\d{3}-(sun|rain)"))

    def test_the_fakes_replies_fit_tgis_own_schemas(self, ask, tgi, public_data):
        ask(max_tokens=2, logprobs=True, top_logprobs=2)
        tgi.assert_replies_fit(public_data)
