"""The TGI engine against each quirk of the protocol, in both versions."""

import asyncio
import threading
from contextlib import ExitStack

import pytest

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.tgi.engine import TgiEngine
from beamsplit.errors import ConfigError
from beamsplit.generation import Generation, Sampling
from beamsplit.settings import ModelSettings
from tests.inprocess import serving
from tests.pictures import image_part, scene
from tests.scripted import scripted_model
from tests.servers import Endpoint, eventually, free_port
from tests.suites.tools import PING, TOOL, Forecast, named
from tests.support.fake_tgi import VERSIONS, Refusal, fake_tgi, tgi_model
from tests.support.pdfs import file_part, pdf
from tests.support.tiny_legacy import CALL
from tests.tiny import tiny_checkpoint

HELLO = [{"role": "user", "content": "Hello"}]
END = "<|eot_id|>"


@pytest.fixture(scope="module", params=VERSIONS)
def pair(request, functionary):
    with (
        fake_tgi(request.param, source=functionary, max_input=600, max_total=700) as tgi,
        serving({"models": [tgi_model(tgi)]}) as endpoint,
    ):
        yield tgi, endpoint


@pytest.fixture
def tgi(pair):
    pair[0].script = ["Fine.", END]
    return pair[0]


@pytest.fixture
def ask(pair, tgi):
    return lambda messages=HELLO, **fields: pair[1].chat(messages=messages, **fields)


def said(answer):
    return answer.json["choices"][0]["message"]


def user(text):
    return [{"role": "user", "content": text}]


def engine(model):
    return TgiEngine(Checkpoint(ModelSettings(**model)))


def test_the_model_reads_our_token_ids_with_one_bos(pair, tgi, ask):
    usage = ask().json["usage"]
    assert tgi.prompts[-1] == pair[1].send("/tokenize", {"messages": HELLO}).json["tokens"]
    assert tgi.prompts[-1].count(tgi.tokenizer.bos_token_id) == 1
    assert usage["prompt_tokens"] == len(tgi.prompts[-1])


@pytest.mark.parametrize("server_adds_one", [True, False])
def test_there_is_one_bos_whoever_writes_it(functionary, server_adds_one):
    """A template writes it where TGI adds one too; Functionary's prompts leave it out."""
    templated = {"chat_template": "{{ bos_token }}{{ messages[0].content }}"}
    source, model = (functionary, templated)
    if not server_adds_one:
        source, model = tiny_checkpoint("text"), {"tool_format": "functionary-v3"}
    with (
        fake_tgi("3.3.7", source=source) as tgi,
        serving({"models": [tgi_model(tgi) | model]}) as endpoint,
    ):
        endpoint.chat(messages=HELLO, max_tokens=1)
        (prompt,) = tgi.prompts
        assert prompt[0] == tgi.tokenizer.bos_token_id != prompt[1]


@pytest.mark.parametrize("whole", [{}, {"best_of": 2}])
def test_a_marker_that_tgis_text_drops_still_makes_a_call(tgi, ask, whole):
    tgi.script = [f"{CALL}ping\n{{}}{END}"]
    (call,) = said(ask(tools=[PING], **whole))["tool_calls"]
    assert call["function"] == {"name": "ping", "arguments": "{}"}
    assert tgi.sent[-1][1]["generated_text"] == "ping\n{}"


@pytest.mark.parametrize("choice", [named("forecast"), "required"])
def test_a_forced_call_is_valid_even_from_random_weights(tgi, ask, choice):
    tgi.script = None
    other = {"type": "function", "function": TOOL["function"] | {"name": "outlook"}}
    (call,) = said(ask(tools=[TOOL, other], tool_choice=choice, temperature=0))["tool_calls"]
    assert Forecast.model_validate_json(call["function"]["arguments"])


def test_a_raw_prompt_is_continued_with_one_bos(pair, tgi):
    reply = pair[1].send("/v1/completions", {"prompt": "All is"}).json
    assert reply["choices"][0]["text"] == "Fine."
    assert tgi.prompts[-1] == tgi.tokenizer.encode("All is")


def test_characters_split_over_tokens_arrive_whole(tgi, ask):
    tgi.script = ["灯台 🌊", END]
    pieces = [c["choices"][0]["delta"].get("content", "") for c in ask(stream=True).events[:-1]]
    assert "".join(pieces) == "灯台 🌊"


def test_more_stop_strings_than_tgi_takes_all_work(tgi, ask):
    tgi.script = ["The harbour is quiet.", END]
    assert said(ask(stop=[*"123456", "bour i"]))["content"] == "The har"


def test_an_end_in_the_last_allowed_place_is_a_stop(ask):
    assert ask(max_tokens=3).json["choices"][0]["finish_reason"] == "stop"


def test_the_reply_is_fitted_to_tgis_context(tgi, ask):
    tgi.script = [" on" * 1000]
    reply = ask(user(" word" * 450), max_tokens=4096).json
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (700, "length")


def test_a_prompt_over_tgis_limit_gets_both_numbers_before_any_header(ask):
    answer = ask(user(" word" * 600), stream=True)
    assert (answer.status, answer.error["code"]) == (400, "context_length_exceeded")
    assert "takes 600" in answer.error["message"]


def test_a_vision_checkpoint_is_a_text_model_and_a_route_goes_past_it():
    source = str(tiny_checkpoint("qwen2-vl"))
    routes = [{"name": "both", "targets": [{"model": "blind"}], "fallbacks": ["eyes"]}]
    with fake_tgi("3.3.7", source=tiny_checkpoint("text")) as tgi:
        blind = tgi_model(tgi) | {"name": "blind", "source": source}
        models = [blind, scripted_model("eyes", source=source)]
        with serving({"models": models, "routes": routes}) as endpoint:

            def chat(model, text="Hello", **fields):
                return endpoint.chat(model=model, messages=user(text), max_tokens=1, **fields).json

            eventually(lambda: {s["state"] for s in endpoint.states().values()} == {"ready"})
            assert endpoint.client.models.retrieve("blind").input_modalities == ["text"]
            assert chat("blind", [file_part(pdf("Sales rose."))])["model"] == "blind"
            assert "Sales rose." in tgi.tokenizer.decode(tgi.prompts[-1])
            assert chat("both", [image_part(scene(0, (56, 56)))])["model"] == "eyes"
            assert chat("both", presence_penalty=0.5)["model"] == "eyes"


def test_markdown_images_in_text_never_reach_tgi_as_images(tgi, ask):
    assert ask(user("![](a.png) and ![]![](b.png)(c.png)")).status == 200
    assert "![ ](a.png)" in tgi.requests[-1]["inputs"]
    assert "![](" not in tgi.requests[-1]["inputs"]


def test_best_of_returns_the_likelier_reply(tgi, ask):
    tgi.script = None
    choice = ask(best_of=2, max_tokens=4, logprobs=True, top_logprobs=2).json["choices"][0]
    whole = tgi.sent[-1][1]
    assert choice["message"]["content"] == whole["generated_text"]
    assert len(whole["details"]["best_of_sequences"]) == 1
    assert [len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]] == [2] * 4


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": user(f"a{END}b")}, "messages"),
        ({"best_of": 3}, "best_of"),
        ({"best_of": 2, "stream": True}, "best_of"),
        ({"best_of": 2, "temperature": 0}, "best_of"),
        ({"best_of": 2, "seed": 1}, "best_of"),
    ],
)
def test_what_tgi_cannot_do_is_refused_without_asking_it(tgi, ask, fields, param):
    asked = len(tgi.requests)
    answer = ask(**fields)
    assert (answer.status, answer.error["param"], len(tgi.requests)) == (400, param, asked)


@pytest.mark.parametrize("mode", [{"stream": True}, {"best_of": 2}])
@pytest.mark.parametrize(
    ("kind", "status"), [("validation", 400), ("overloaded", 429), ("generation", 503)]
)
def test_tgis_errors_get_their_status_though_its_streams_say_200(tgi, ask, mode, kind, status):
    tgi.script = [Refusal(kind, "the reason")]
    answer = ask(**mode)
    assert answer.status == status
    assert answer.error["message"].endswith("the reason")
    assert ("Retry-After" in answer.headers) == (status != 400)


def test_json_without_properties_works_where_tgi_takes_it(tgi, ask):
    assert ask(response_format={"type": "json_object"}).status == (200 if tgi.old else 400)


@pytest.mark.parametrize("ending", [None, Refusal("generation", "CUDA error")])
def test_a_reply_that_breaks_off_is_an_error_and_not_a_short_reply(tgi, ask, ending):
    tgi.script = ["Half of", ending]
    assert ask().status == 503
    assert any("error" in event for event in ask(stream=True).events)


async def test_closing_a_reply_cancels_the_work_in_tgi(tgi):
    client, tgi.script = engine(tgi_model(tgi)), None
    before = len(tgi.sent)
    deltas = client.generate(Generation("r", (5,), Sampling(500, temperature=0), prompt="Hi"))
    await anext(deltas)
    await deltas.aclose()
    await asyncio.to_thread(eventually, lambda: not tgi.running)
    assert not any(event["details"] for _, event in tgi.sent[before:])


def test_the_fake_shows_the_quirks_and_fits_tgis_schemas(tgi, public_data):
    def generate(path, **parameters):
        return Endpoint(tgi.url).send(path, {"inputs": "Hi", "parameters": parameters})

    assert generate("/generate", temperature=0).status == 422
    assert generate("/generate_stream", top_p=1.0).status == 200
    assert generate("/generate", stop=["."]).json["generated_text"] == "Fine."
    assert "[DONE]" not in generate("/generate_stream", stop=["."]).text
    tgi.assert_replies_fit(public_data)


def test_an_outage_is_a_503_and_the_new_servers_limits_are_read(functionary):
    port, silence = free_port(), threading.Event()
    with ExitStack() as first:
        tgi = first.enter_context(fake_tgi("2.0.4", port, source=functionary))
        with serving({"models": [tgi_model(tgi, timeout_s=0.5)]}) as endpoint:
            tgi.script = [silence]
            assert endpoint.chat(messages=HELLO).status == 503
            silence.set()
            first.close()
            assert endpoint.chat(messages=HELLO).status == 503
            with fake_tgi("3.3.7", port, source=functionary, max_input=10):
                assert "takes 10" in endpoint.chat(messages=HELLO).error["message"]


def test_the_api_key_comes_from_the_named_variable(functionary, monkeypatch):
    with fake_tgi("3.3.7", source=functionary, key="secret", script=["Hi", END]) as tgi:
        with pytest.raises(ConfigError, match="api_key_env"):
            engine(tgi_model(tgi))
        monkeypatch.setenv("TGI_KEY", "secret")
        with serving({"models": [tgi_model(tgi, api_key_env="TGI_KEY")]}) as endpoint:
            assert said(endpoint.chat(messages=HELLO))["content"] == "Hi"


def test_an_unhealthy_server_or_another_models_is_refused_at_the_start(functionary):
    with fake_tgi("3.3.7", source=functionary, healthy=False) as tgi:
        with pytest.raises(ConfigError, match="no healthy TGI server"):
            engine(tgi_model(tgi, startup_timeout_s=0.001))
        tgi.healthy, tgi.tokenize = True, lambda _: [{"id": 500}]
        with pytest.raises(ConfigError, match="whose tokenizer is not this model's"):
            engine(tgi_model(tgi))
