"""OpenAI's Python SDK, LangChain and the Agents SDK, unmodified, against real models."""

from typing import Literal

import openai
import pydantic
import pytest

from tests.pictures import data_url, disc, encoded, image_part

CAPITAL = "What is the capital of France?"
WEATHER = "What is the weather in Paris?"
COLOUR = "What colour is the circle?"
TEXT = {"model": "text", "temperature": 0}


class Place(pydantic.BaseModel):
    """Get the weather in a city."""

    city: Literal["Oslo", "Paris", "Rome"]


class Forecast(pydantic.BaseModel):
    """What the weather is like."""

    weather: Literal["sunny", "raining", "snowing"]


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
async def async_client(endpoint):
    async with openai.AsyncOpenAI(base_url=f"{endpoint.url}/v1", api_key=endpoint.key) as client:
        yield client


def test_chats_stream_helper_assembles_a_parsed_call(endpoint):
    tool = {"tools": [openai.pydantic_function_tool(Place)], "tool_choice": "required"}
    with endpoint.client.chat.completions.stream(
        messages=user(WEATHER), parallel_tool_calls=False, **tool, **TEXT
    ) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.parsed_arguments == Place(city="Paris")


def test_the_parse_helpers_give_the_model_they_were_given(endpoint):
    client = endpoint.client
    chat = client.chat.completions.parse(messages=user(CAPITAL), response_format=Place, **TEXT)
    response = client.responses.parse(input=CAPITAL, text_format=Place, **TEXT)
    assert chat.choices[0].message.parsed == response.output_parsed == Place(city="Paris")


def test_the_responses_stream_helper_follows_a_reply_about_an_image(endpoint):
    image = {"type": "input_image", "image_url": data_url(encoded(disc("blue")))}
    parts = [image, {"type": "input_text", "text": COLOUR}]
    with endpoint.client.responses.stream(
        model="auto", input=user(parts), temperature=0, max_output_tokens=20
    ) as stream:
        snapshots = [e.snapshot for e in stream if e.type == "response.output_text.delta"]
        response = stream.get_final_response()
    assert (response.model, response.output_text) == ("vision", snapshots[-1])
    assert "blue" in response.output_text.lower()


def test_a_real_models_events_fit_openais_description(endpoint, conforms):
    body = {"input": CAPITAL, "stream": True, "top_logprobs": 1, "max_output_tokens": 3, **TEXT}
    events = endpoint.send("/v1/responses", body).events
    assert events[-1]["type"] == "response.incomplete"
    for event in events:
        conforms(event, "ResponseStreamEvent")


def test_completions_continue_text_whole_and_streamed(endpoint):
    fields = {"prompt": "The capital of France is", "max_tokens": 1, **TEXT}
    (choice,) = endpoint.client.completions.create(logprobs=2, **fields).choices
    assert [choice.text] == choice.logprobs.tokens == [" Paris"]
    chunks = endpoint.client.completions.create(stream=True, echo=True, **fields)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "The capital of France is Paris"


async def test_the_async_client_reaches_every_route(async_client):
    assert {"text", "vision"} <= {model.id async for model in async_client.models.list()}
    chat = await async_client.chat.completions.create(messages=user(CAPITAL), max_tokens=20, **TEXT)
    async with async_client.responses.stream(input=CAPITAL, max_output_tokens=20, **TEXT) as stream:
        response = await stream.get_final_response()
    assert "Paris" in response.output_text
    assert response.output_text == chat.choices[0].message.content
    raw = await async_client.completions.create(prompt="1, 2, 3,", max_tokens=2, **TEXT)
    assert raw.choices[0].text == " 4"


def test_the_sdk_raises_its_own_errors(endpoint):
    with pytest.raises(openai.NotFoundError, match="ttl_s") as refusal:
        endpoint.client.responses.create(input="Hi", previous_response_id="resp_1", **TEXT)
    assert refusal.value.param == "previous_response_id"


@pytest.fixture(params=[False, True], ids=["chat", "responses"])
def chat_model(request, endpoint, monkeypatch):
    for variable in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING"):
        monkeypatch.setenv(variable, "false")
        monkeypatch.setenv(f"{variable}_V2", "false")
    return pytest.importorskip("langchain_openai").ChatOpenAI(
        base_url=f"{endpoint.url}/v1",
        api_key=endpoint.key,
        model="auto",
        temperature=0,
        max_tokens=40,
        use_responses_api=request.param,
    )


def test_langchain_calls_a_tool_and_reads_its_result(chat_model):
    called = chat_model.bind_tools([Place], tool_choice="Place").invoke(WEATHER)
    (call,) = called.tool_calls
    assert call["args"] == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "It is snowing in Paris."}
    forecast = chat_model.with_structured_output(Forecast).invoke([*user(WEATHER), called, result])
    assert forecast == Forecast(weather="snowing")


def test_langchain_streams_a_reply_about_an_image(chat_model):
    parts = [image_part(disc("green")), {"type": "text", "text": COLOUR}]
    assert "green" in "".join(chunk.text for chunk in chat_model.stream(user(parts))).lower()


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
async def test_an_agent_takes_a_tool_turn(async_client, monkeypatch, streamed):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool(is_enabled=lambda *_: not asked)
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return f"It is snowing in {city}."

    agent = agents.Agent(
        name="forecaster",
        model=agents.OpenAIResponsesModel("text", async_client),
        model_settings=agents.ModelSettings(tool_choice="required", temperature=0, max_tokens=60),
        tools=[get_weather],
        output_type=Forecast,
    )
    if streamed:
        run = agents.Runner.run_streamed(agent, WEATHER, max_turns=3)
        assert [event async for event in run.stream_events()]
    else:
        run = await agents.Runner.run(agent, WEATHER, max_turns=3)
    assert set(asked) == {"Paris"}
    assert run.final_output == Forecast(weather="snowing")
