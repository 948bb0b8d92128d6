"""The Agents SDK and the Vercel AI SDK, on their default settings, against two ingress replicas."""

import json
import re
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil
import pytest

from tests.servers import KEY, beamsplit_serve, eventually, write_config
from tests.slow.agent_clients.engine import agent_model
from tests.slow.clients.programs import node_folder, output_of
from tests.support.downloads import SMOLLM, downloaded
from tests.support.redis_server import PASSWORD, redis_server
from tests.support.responses import THINKING_TEMPLATE, call

CITIES = ["Oslo", "Paris", "Rome"]
NO_CPU = {"resources": {"cpus": 0}}


def question(city):
    return f"How is {city}?"


def answer(city):
    return f"Take a coat to {city}."


def steps():
    """A turn is answered only if every earlier question, result and answer is in the prompt."""
    for before, city in zip([None, *CITIES], CITIES, strict=False):
        needs = [question(city), *([answer(before)] if before else [])]
        yield needs, f"<think>Look it up.</think>One moment.{call('weather', city=city)}"
        yield [f"It is snowing in {city}."], answer(city)


@contextmanager
def graph(folder, store, **variables):
    downloaded(SMOLLM)
    models = [agent_model("forecaster", steps(), chat_template=THINKING_TEMPLATE)]
    args = {"models": models, "ingress": NO_CPU, "media": NO_CPU, "store": store}
    scaling = {"min_replicas": 2, "max_replicas": 2, "target_ongoing_requests": 128}
    deployments = [{"name": "ingress", "autoscaling_config": scaling}]
    config = write_config(folder, args, deployments=deployments)
    with beamsplit_serve("--config", config, BEAMSPLIT_API_KEYS=KEY, **variables) as server:
        yield server


def replicas_that_responded(server):
    logs = Path(re.search(r"Logs are in (\S+)", server.process.output)[1])
    return sum(
        bool(re.search(r'"POST /v1/responses".*"status": 200', log.read_text()))
        for log in logs.glob("replica_*ingress*")
    )


class AgentsSdk:
    """It carries a conversation on as its guide to server-managed ones does."""

    def __init__(self, folder, streamed):
        self.streamed, self.previous = streamed, None

    async def ask(self, server, text):
        agents = pytest.importorskip("agents")
        agents.set_tracing_disabled(True)

        @agents.function_tool
        def weather(city: str) -> str:
            """Get the weather in a city."""
            return f"It is snowing in {city}."

        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
            model = agents.OpenAIResponsesModel("forecaster", client)
            agent = agents.Agent(name="forecaster", model=model, tools=[weather])
            chained = {"previous_response_id": self.previous, "auto_previous_response_id": True}
            if self.streamed:
                run = agents.Runner.run_streamed(agent, text, **chained)
                assert [event async for event in run.stream_events()]
            else:
                run = await agents.Runner.run(agent, text, **chained)
        self.previous = run.last_response_id
        return run.final_output


class VercelSdk:
    def __init__(self, folder, streamed):
        self.variables = {"HISTORY": str(folder / f"{streamed}.json"), "STREAM": "1" * streamed}

    async def ask(self, server, text):
        program = Path(__file__).with_name("vercel_client.mjs").read_text()
        connection = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": KEY}
        variables = self.variables | connection | {"QUESTION": text}
        command = ["node", "--input-type=module"]
        seen = json.loads(output_of(command, variables, input=program, cwd=node_folder()))
        assert seen["references"], "the SDK did not use the store"
        return seen["text"]


@pytest.fixture
def clients(tmp_path):
    return [sdk(tmp_path, streamed) for sdk in (AgentsSdk, VercelSdk) for streamed in (False, True)]


async def take_turns(clients, server, cities):
    for city in cities:
        answers = [await client.ask(server, question(city)) for client in clients]
        assert answers == [answer(city)] * len(clients)


async def test_conversations_cross_ingress_replicas_with_nothing_set_up(clients, tmp_path):
    with graph(tmp_path, {}) as server:
        await take_turns(clients, server, CITIES)
        eventually(lambda: replicas_that_responded(server) == 2, what="both replicas' logs")

        family = server.process.family()
        actors = [p for p in family if re.search("SharedObjects|HeadDisk", "".join(p.cmdline()))]
        assert len(actors) == 2
        for actor in actors:
            actor.kill()
        psutil.wait_procs(actors, 10)
        assert server.send(f"/v1/responses/{clients[0].previous}").status == 200
        again = server.client.responses.create(model="forecaster", input="Hi", store=True)
        assert all(server.client.responses.retrieve(again.id) == again for _ in range(8))


async def test_with_redis_they_outlive_a_restart_of_the_graph(clients, tmp_path):
    with redis_server() as redis:
        for cities in (CITIES[:2], CITIES[2:]):
            store = {"url": redis.url}
            with graph(tmp_path, store, BEAMSPLIT_STORE_PASSWORD=PASSWORD) as server:
                await take_turns(clients, server, cities)
