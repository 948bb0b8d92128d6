"""Cheap checks come first: a place in the queue, then the length, and last the grammar."""

import asyncio
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace

import psutil
import pytest

from beamsplit.admission.states import Queue
from beamsplit.admission.usage import Caller, UsageRecord
from beamsplit.conversation import Conversation, Message, OutputFormat, Tool
from beamsplit.errors import InvalidRequest, Overloaded, TooLarge
from beamsplit.generation import MediaPart
from beamsplit.pipeline.gateway import Gateway
from beamsplit.pipeline.lifetime import Lifetime
from beamsplit.pipeline.preparation import compiler
from beamsplit.pipeline.request import Request
from beamsplit.prompts.grammar.repeats import find_repeat_error
from beamsplit.prompts.grammar.worker import Worker
from beamsplit.prompts.tokens import Tokens
from beamsplit.settings import MIB, parse_settings
from tests.inprocess import LocalBackend, recording_metrics
from tests.pictures import data_url, disc, encoded
from tests.scripted import scripted_model
from tests.tiny import tiny_checkpoint

CONTEXT = 2048
# It spells out two million characters, in a form that only compiling it shows.
SLOW = "([a-a]{1000}){2000}"
PHOTO = MediaPart("image", data_url(encoded(disc("red", (56, 56)))))


@pytest.fixture(scope="module")
def catalogue():
    """Loading a tokenizer is slow, so every gateway here shares one."""
    source, args = str(tiny_checkpoint("qwen2-vl")), {"max_model_len": CONTEXT}
    models = [scripted_model(source=source, engine_args=args)]
    settings = parse_settings({"models": models})
    catalogue = Gateway(settings, None, None).catalogue
    asyncio.run(catalogue.warm(catalogue.settings))
    return catalogue


@pytest.fixture
def gateway_with(catalogue, monkeypatch):
    monkeypatch.setattr("beamsplit.pipeline.gateway.Catalogue", lambda *_: catalogue)

    def make(queue_of=lambda _: None, **ingress):
        settings = parse_settings({"models": [*catalogue.settings.values()], "ingress": ingress})
        backend, metrics = LocalBackend(settings), recording_metrics(defaultdict(list))
        return Gateway(settings, backend, metrics, queue_of=queue_of)

    return make


def spy(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or method(*a, **k))
    return calls


def chat(*parts, **fields):
    return Conversation((Message("user", parts or ("Hi",)),), **fields)


def matching(regex):
    return chat(output=OutputFormat(regex=regex, param="regex"))


def unending():
    """A request that keeps its reservation until its `held` is closed."""
    return Lifetime(Caller(), UsageRecord(Caller()), ExitStack())


async def ask(gateway, prompt, lifetime=None, **fields):
    reply = await gateway.answer(Request(prompt, **fields), lifetime or unending())
    return reply.inputs[0].prompt


async def count(gateway, conversation):
    _, prepared = await gateway.preview(Request(conversation), unending())
    return prepared.tokens


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def test_a_full_queue_is_met_before_any_photo_is_fetched(gateway_with, monkeypatch):
    queue = Queue(waiting=0, limit=2, slots=1)
    gateway, first = gateway_with(lambda _: queue), unending()
    fetched = spy(monkeypatch, LocalBackend, "prepare")
    await ask(gateway, chat(), first, n=2)
    await ask(gateway, ("raw",))
    with pytest.raises(Overloaded, match="its queue of 2 is full"):
        await ask(gateway, chat(*[PHOTO] * 24))
    first.held.close()
    queue = Queue(waiting=2, limit=2, slots=100)
    with pytest.raises(Overloaded):
        await ask(gateway, chat(PHOTO))
    assert fetched == []
    queue = Queue(waiting=1, limit=2, slots=1)
    assert (await ask(gateway, chat(PHOTO))).media_parts == (PHOTO,)


@pytest.mark.parametrize("as_prompt", [chat, lambda text: (text,)], ids=["chat", "raw"])
@pytest.mark.parametrize(
    ("words", "problem"), [(2_000_000, "max_prompt_characters"), (700_000, "at least")]
)
async def test_a_long_text_is_refused_with_little_of_it_tokenised(
    gateway_with, monkeypatch, as_prompt, words, problem
):
    encodings = spy(monkeypatch, Tokens, "encode")
    with pytest.raises(InvalidRequest, match=problem) as refusal:
        await ask(gateway_with(), as_prompt("word " * words))
    assert refusal.value.code == "context_length_exceeded"
    assert sum(len(text) for _, text in encodings) < 40_000


async def test_a_long_text_of_few_tokens_still_fits(gateway_with):
    assert len((await ask(gateway_with(), chat(" responsibilities" * 2000))).token_ids) > 2000


async def test_a_text_longer_than_the_context_is_counted_up_to_the_limit(gateway_with):
    gateway = gateway_with(max_prompt_characters=100_000)
    one, many = [await count(gateway, chat(" word" * words)) for words in (1, 19_000)]
    assert many - one == 18_999
    with pytest.raises(TooLarge, match="100,005 characters; the limit is 100,000"):
        await count(gateway, chat(" word" * 20_001))


async def test_a_prompt_that_cannot_fit_gets_no_grammar_and_no_photo(gateway_with, monkeypatch):
    compiled, fetched = (
        spy(monkeypatch, Worker, "compile"),
        spy(monkeypatch, LocalBackend, "prepare"),
    )
    tools = tuple(Tool(f"tool{number}", "word " * 60) for number in range(40))
    with pytest.raises(InvalidRequest, match="maximum context length"):
        await ask(gateway_with(), chat("Hi", PHOTO, tools=tools))
    assert (compiled, fetched) == ([], [])


async def test_a_truncated_prompt_keeps_its_grammar(gateway_with):
    long = replace(matching("a+"), messages=chat("word " * 20_000).messages)
    assert (await ask(gateway_with(), long, truncate_prompt_tokens=100)).grammar.regex == "a+"


async def test_a_grammar_or_its_refusal_is_compiled_once(gateway_with, monkeypatch):
    gateway, compiled = gateway_with(), spy(monkeypatch, Worker, "compile")
    tools = (Tool("tide", parameters={"properties": {"port": {"type": "string"}}}),)
    prompts = await asyncio.gather(*(ask(gateway, chat(f"{n}", tools=tools)) for n in range(4)))
    prompts.append(await ask(gateway, chat("later", tools=tools)))
    model = await gateway.catalogue.load("scripted")
    direct = model.prompter.build(chat("later", tools=tools))
    assert prompts[-1] == direct
    assert {prompt.grammar for prompt in prompts} == {direct.grammar}
    for _ in range(2):
        with pytest.raises(InvalidRequest, match="cannot be enforced"):
            await ask(gateway, matching("(unclosed"))
    assert len(compiled) == 2


@pytest.mark.parametrize(
    ("limits", "named"),
    [({"cpu_s": 0.2}, r"0\.2 s of CPU time"), ({"memory_bytes": 4 * MIB}, "4,194,304 bytes")],
)
async def test_a_compile_ends_at_its_budget(gateway_with, limits, named):
    with pytest.raises(InvalidRequest, match=named) as refusal:
        await ask(gateway_with(grammar=limits), matching(SLOW))
    assert refusal.value.param == "regex"


async def test_slow_grammars_let_a_quick_one_pass_and_stop_when_their_clients_leave(
    gateway_with, monkeypatch
):
    monkeypatch.setattr(compiler, "QUICK_S", 0.3)
    gateway, compiled = gateway_with(grammar={"workers": 1}), spy(monkeypatch, Worker, "compile")
    slow = [asyncio.create_task(ask(gateway, matching(SLOW + end))) for end in "xy"]
    await until(lambda: len(compiled) == 2)
    running, stopped = (call[0] for call in compiled)
    monkeypatch.setattr(compiler, "QUICK_S", 60)  # The slow ones have read it already.
    assert (await ask(gateway, matching("yes|no"))).grammar.regex == "yes|no"
    await until(lambda: not stopped.is_alive)
    assert running.is_alive
    assert not any(task.done() for task in slow)
    for task in slow:
        task.cancel()
    await until(lambda: not running.is_alive)


async def test_a_worker_that_died_while_idle_is_replaced(gateway_with):
    gateway = gateway_with()
    await ask(gateway, matching("a"))
    for child in psutil.Process().children():
        if child.status() != psutil.STATUS_ZOMBIE and Worker.__module__ in child.cmdline():
            child.kill()
    await until(lambda: not any(worker.is_alive for worker in compiler._idle))
    assert (await ask(gateway, matching("b"))).grammar.regex == "b"


@pytest.mark.parametrize(
    "pattern",
    ["(a{1000}){1000}", "[xy](?:ab{200}|c){200,}", "(?P<n>(\\.{99}){99}){3}", "([a]{30000})?"],
)
def test_a_pattern_that_spells_out_a_huge_text_is_found_by_reading_it(pattern):
    assert "limit of 20000 characters" in find_repeat_error(pattern)


@pytest.mark.parametrize(
    "pattern",
    [
        r"(?:a){20000}",
        r"(.{100}\n){300}",
        r"(\w{1,1000} ){1,1000}",
        r"[{(]{99999}\p{L}{99999}\{99999}",
        "a{15000}|b{15000}",
        "))[{{",
    ],
)
def test_other_counts_pass(pattern):
    assert find_repeat_error(pattern) is None


async def test_such_a_pattern_is_refused_unless_its_schema_is_not_strict(gateway_with):
    gateway, pattern = gateway_with(), "[xy](a{1000}){1000}"
    output = OutputFormat({"type": "string", "pattern": pattern})
    assert "1000" not in (await ask(gateway, chat(output=output))).grammar.llguidance
    strict = chat(output=replace(output, strict=True))
    for conversation in (matching(pattern), strict, matching("[a-a]{30000}")):
        with pytest.raises(InvalidRequest, match="limit of 20000 characters"):
            await ask(gateway, conversation)
