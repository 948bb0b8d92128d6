"""The root, the playground's delivery and the OpenAPI document, on a server that has keys."""

import re

import jsonschema
import pytest
from starlette.testclient import TestClient

from beamsplit.api.app import create_app
from beamsplit.capabilities import BUILT_IN_ENGINES, engine_spec
from beamsplit.pipeline.gateway import Gateway
from beamsplit.settings import parse_settings
from tests.inprocess import recording_metrics, serving
from tests.scripted import scripted_model
from tests.servers import KEY, ROOT, Endpoint
from tests.support.downloads import SMOLVLM
from tests.support.tiny_retrieval import on_transformers, tiny_embedder, tiny_reranker

PAGES = ("api.md", "messages.md", "responses.md", "retrieval.md", "console.md", "batches.md")
MANUAL = "\n".join((ROOT / "docs" / page).read_text() for page in PAGES)
BROWSER = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}


@pytest.fixture(scope="module")
def args(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text(KEY)
    one_tile = {"mm_processor_kwargs": {"do_image_splitting": False}}
    model = scripted_model(source=SMOLVLM, engine_args=one_tile)
    models = [
        model,
        on_transformers("embed", tiny_embedder(tmp_path_factory.mktemp("embed"))),
        on_transformers("rerank", tiny_reranker(tmp_path_factory.mktemp("rerank"))),
    ]
    return {"models": models, "ingress": {"api_keys_file": str(keys)}}


@pytest.fixture(scope="module")
def server(args):
    with serving(args) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def stranger(server):
    return Endpoint(server.url, key="wrong")


@pytest.fixture(scope="module")
def document(stranger):
    return stranger.send("/openapi.json").json


def operations(document):
    return [
        (path, item) for path, methods in document["paths"].items() for item in methods.values()
    ]


def test_the_root_greets_a_probe(stranger):
    assert "Beamsplit" in stranger.send("/").json["message"]


def test_the_root_sends_a_browser_to_the_playground(stranger):
    with stranger.open("/", headers=BROWSER) as page:
        assert (page.status, page.url) == (200, f"{stranger.url}/playground")


@pytest.mark.parametrize("path", ["/v1", "/v1/"])
def test_the_base_url_says_what_it_is_for_and_sends_a_browser_on(stranger, path):
    assert "/v1/chat/completions" in stranger.send(path).json["message"]
    with stranger.open(path, headers=BROWSER) as page:
        assert (page.status, page.url) == (200, f"{stranger.url}/playground")


@pytest.mark.parametrize("root", ["/llm", "/llm/", "/llm/v1"])
def test_it_does_so_under_a_route_prefix(args, root):
    app = create_app(Gateway(parse_settings(args), None, recording_metrics({})))
    page = TestClient(app, "http://localhost", root_path="/llm").get(root, headers=BROWSER)
    assert (page.status_code, page.url.path) == (200, "/llm/playground")


@pytest.mark.parametrize("page", ["/playground", "/console"])
def test_a_page_may_reach_nothing_but_this_server(stranger, page):
    rules = stranger.send(page).headers["Content-Security-Policy"].split("; ")
    assert {"default-src 'none'", "require-trusted-types-for 'script'"} <= set(rules)
    sources = {source for rule in rules for source in rule.split()[1:]}
    unhashed = {source for source in sources if not source.startswith("'sha256-")}
    assert unhashed == {"'none'", "'self'", "'script'", "data:", "blob:"}


@pytest.mark.parametrize("page", ["/docs", "/redoc"])
@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_the_reference_pages_load_everything_from_this_server_with_no_key(args, prefix, page):
    app = create_app(Gateway(parse_settings(args), None, recording_metrics({})))
    client = TestClient(app, "http://localhost", root_path=prefix)
    html = client.get(prefix + page)
    links = re.findall(r"""(?:src=|href=|url=|url: )["']([^"']+)""", html.text)
    assert len(links) >= 3
    assert "//" not in "".join(links)
    assert {client.get(html.url.join(link)).status_code for link in links} == {200}


def test_every_route_is_described_with_its_reply(document):
    for path, operation in operations(document):
        assert operation["description"], path
        assert any(kind.get("schema") for kind in operation["responses"]["200"]["content"].values())


def test_every_route_is_in_a_group_and_every_field_is_described(document):
    groups = [tag["name"] for tag in document["tags"]]
    assert document["paths"]["/v1/messages/batches"]["post"]["tags"] == ["Batches and files"]
    for path, operation in operations(document):
        assert operation["tags"][0] in groups
        fields = {each["name"]: each for each in operation.get("parameters", ())}
        for content in operation.get("requestBody", {}).get("content", {}).values():
            name = content["schema"].get("$ref", "").rpartition("/")[2]
            fields |= document["components"]["schemas"].get(name, content["schema"])["properties"]
        assert [name for name in fields if "description" not in fields[name]] == [], path


def test_the_document_asks_for_a_key_exactly_where_the_server_does(document, stranger):
    assert document["components"]["securitySchemes"]["bearer"]["scheme"] == "bearer"
    for path, operation in operations(document):
        answer = stranger.send(path, {} if "requestBody" in operation else None)
        assert (answer.status == 401) == ("security" in operation), path


def test_every_example_works_and_fits_the_document(document, server):
    def check(value, content):
        schema = content["application/json"]["schema"]
        jsonschema.validate(value, {**schema, "components": document["components"]})

    posts = [(path, item) for path, item in operations(document) if "requestBody" in item]
    # An upload is a form, and a batch needs the id that it gives.
    posts = [(path, item) for path, item in posts if path not in ("/v1/files", "/v1/batches")]
    assert len(posts) >= 4
    for path, operation in posts:
        content = operation["requestBody"]["content"]
        for example in content["application/json"]["examples"].values():
            check(example["value"], content)
            answer = server.send(path, example["value"])
            assert answer.status == 200, answer.text
            if not example["value"].get("stream"):
                check(answer.json, operation["responses"]["200"]["content"])


def test_the_manual_has_every_route_and_request_field(document):
    for path, operation in operations(document):
        assert path.removesuffix("{model}") in MANUAL
        if body := operation.get("requestBody"):
            ((_, content),) = body["content"].items()
            name = content["schema"].get("$ref", "").rpartition("/")[2]
            for field in document["components"]["schemas"].get(name, content["schema"])[
                "properties"
            ]:
                assert re.search(rf"`{field}[`.:]", MANUAL), field


def test_the_manuals_table_of_engines_is_what_they_declare():
    table = MANUAL.partition("### What each engine honours")[2].partition("\n## ")[0]
    (_, *engines), _, *rows = [
        [cell.strip(" `") for cell in line.split("|")[1:-1]]
        for line in table.splitlines()
        if line.startswith("|")
    ]
    assert set(engines) == set(BUILT_IN_ENGINES)
    for column, engine in enumerate(engines, 1):
        refused = {row[0] for row in rows if row[column] == "no" and row[0].isidentifier()}
        assert refused == engine_spec(engine).unsupported, engine
