"""Each old server's clients, against the command line that docs/migration.md gives for it."""

import base64
import json
import re
import shlex
from contextlib import ExitStack, contextmanager

import openai

from tests.pictures import asking, data_url, encoded, scene
from tests.servers import ROOT, beamsplit_serve, eventually
from tests.suites.tools import TOOL, WEATHER, Forecast, named
from tests.support import tiny_legacy
from tests.support.fake_docker import ID, fake_docker
from tests.support.fake_tgi import fake_tgi
from tests.tiny import tiny_checkpoint

JPEG = encoded(scene(1, (140, 112)), "JPEG")


@contextmanager
def documented(heading, folder, replacements, **variables):
    """Runs that section's command, with a tiny model and on a free port of loopback."""
    section = (ROOT / "docs" / "migration.md").read_text().partition(f"\n## {heading}\n")[2]
    words = shlex.split(re.search(r"^beamsplit serve (.*)", section.replace("\\\n", ""), re.M)[1])
    for flag, value in replacements.items():
        words[words.index(flag) + 1] = str(value)
    for flag in {"--host", "--port"} & set(words):
        del words[(at := words.index(flag)) : at + 2]
    (folder / "images").mkdir()
    (folder / "images" / "lake.jpg").write_bytes(JPEG)
    variables |= {"HF_ASSETS_CACHE": str(folder / "assets"), "CUDA_VISIBLE_DEVICES": ""}
    with beamsplit_serve(*words, cwd=folder, **variables) as endpoint:
        yield endpoint


def picture(url, **fields):
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def content(reply):
    return reply.choices[0].message.content


def joined(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_functionarys_vision_client(tmp_path):
    source = tiny_legacy.original_llava(tmp_path / "model", functionary=True)
    urls = [data_url(JPEG, "image/jpg"), f"file://{tmp_path}/images/lake.jpg"]
    with documented("Functionary vision", tmp_path, {"--model": source}) as endpoint:

        def ask(url, **fields):
            return endpoint.client.chat.completions.create(
                model="meetkai/functionary-vision-small-v0.1",
                messages=asking("What is the weather here?", picture(url)),
                **fields,
            )

        inline, file = (content(ask(url, max_tokens=6)) for url in urls)
        assert inline == file == joined(ask(urls[0], max_tokens=6, stream=True)) != ""
        assert ask(urls[0], tools=[TOOL], tool_choice="auto", max_tokens=6).choices[0].finish_reason

        choice = ask(urls[0], tools=[TOOL], tool_choice=named("forecast")).choices[0]
        assert choice.finish_reason == "tool_calls"
        assert Forecast.model_validate_json(choice.message.tool_calls[0].function.arguments)
        older = ask(urls[0], functions=[TOOL["function"]], function_call={"name": "forecast"})
        assert older.choices[0].message.function_call.name == "forecast"


def test_functionarys_tgi_client(tmp_path):
    source = tiny_legacy.functionary(tmp_path / "model")
    call = f'{tiny_legacy.CALL}forecast\n{{"days": 3}}'
    with ExitStack() as stack:
        tgi = stack.enter_context(fake_tgi("2.0.4", source=source, healthy=False))
        docker = stack.enter_context(fake_docker())
        docker.on_start = lambda: setattr(tgi, "healthy", True)
        replacements = {"--model": source, "--endpoint": tgi.url}
        endpoint = stack.enter_context(
            documented("Functionary TGI", tmp_path, replacements, **docker.environment(tmp_path))
        )

        def ask(script, messages=WEATHER, **fields):
            tgi.script = script and [script, "<|eot_id|>"]
            return endpoint.client.chat.completions.create(
                model="meetkai/functionary-small-v2.5", messages=messages, **fields
            )

        message = ask(call * 2, tools=[TOOL], tool_choice="auto").choices[0].message
        assert [made.function.arguments for made in message.tool_calls] == ['{"days": 3}'] * 2
        sent = tgi.requests[-1]["parameters"]
        assert (sent["temperature"], sent["top_p"]) == (0.6, 0.95)

        results = [
            {"role": "tool", "tool_call_id": made.id, "name": "forecast", "content": "Snow."}
            for made in message.tool_calls
        ]
        history = [*WEATHER, message, *results]
        assert joined(ask("Il neige ❄", history, tools=[TOOL], stream=True)) == "Il neige ❄"
        older = ask(call * 2, functions=[TOOL["function"]]).choices[0]
        assert older.finish_reason == "function_call"
        assert json.loads(older.message.function_call.arguments) == {"days": 3}
        assert content(ask("Fine.", extra_body={"top_k": -1, "best_of": 2})) == "Fine."

        before = len(tgi.sent)
        with ask(None, stream=True, temperature=0) as abandoned:
            next(abandoned)
        eventually(lambda: not tgi.running)
        assert not any(event["details"] for _, event in tgi.sent[before:])

        assert docker.removed == []
        assert endpoint.process.interrupt() == []
        assert docker.removed == [ID]


def test_paddlemixs_client(tmp_path):
    source = tiny_checkpoint("qwen2-vl")
    with documented("PaddleMIX Qwen2-VL", tmp_path, {"--model": source}) as endpoint:
        client = openai.OpenAI(base_url=f"{endpoint.url}/v1/chat/completions", api_key="any")

        def ask(url, **fields):
            system = {"role": "system", "content": [{"type": "text", "text": "Read documents."}]}
            user = {"role": "user", "content": [{"type": "text", "text": "Read it."}, picture(url)]}
            return client.chat.completions.create(
                model="pp-docbee", messages=[system, user], max_tokens=6, seed=1, **fields
            )

        whole = ask(data_url(JPEG, "image/jpeg"))
        assert whole.usage.completion_tokens == 6
        assert joined(ask(f"{tmp_path}/images/lake.jpg", stream=True)) == content(whole) != ""
        assert "/v1/chat/completions/chat" not in endpoint.send("/openapi.json").text


def test_namos_client(tmp_path):
    source = tiny_legacy.namo(tmp_path / "model")
    with documented("Namo", tmp_path, {"--model": source}) as endpoint:
        assert endpoint.send("/").json["message"]
        (listed,) = endpoint.client.models.list()

        def ask(url, model="gpt-4-vision-preview", **fields):
            return endpoint.client.chat.completions.create(
                model=model,
                messages=asking("What is in this image?", picture(url, detail="high")),
                extra_body={"max_new_tokens": 6, "top_k": -1, "meta_data": {}},
                **fields,
            )

        whole = ask(base64.b64encode(JPEG).decode())
        assert whole.usage.completion_tokens == 6
        assert joined(ask(data_url(JPEG), listed.id, stream=True)) == content(whole) != ""
        plain = endpoint.chat(model="namo-500m", messages=WEATHER).json
        assert plain["usage"]["completion_tokens"] == 460
