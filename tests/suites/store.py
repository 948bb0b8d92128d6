"""What stored responses must do, wherever they are kept. A subclass gives `url` a value."""

import openai
import pytest
from openai.types.responses import ResponseItemList

from tests.inprocess import serving
from tests.pictures import data_url, disc, encoded
from tests.scripted import scripted_model
from tests.servers import KEY, Endpoint, eventually
from tests.support.downloads import SMOLVLM
from tests.support.responses import byte_model, call, check_response

OTHER_KEY = "other-key"
CLOCK = {"type": "function", "name": "clock"}
IMAGE = {"type": "input_image", "image_url": data_url(encoded(disc("red")))}


def storing(**store):
    return serving({"models": [byte_model()], "store": store})


def respond(server, said="Hi", **fields):
    return server.send("/v1/responses", {"input": f"SAY({said})END", **fields})


def user(said):
    return {"role": "user", "content": f"SAY({said})END"}


def reference(item):
    return {"type": "item_reference", "id": item["id"]}


class StoreContract:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, url, tmp_path_factory):
        keys = tmp_path_factory.mktemp("store") / "keys"
        keys.write_text(f"{KEY} {OTHER_KEY}")
        args = {
            "models": [scripted_model(source=SMOLVLM)],
            "ingress": {"api_keys_file": keys, "max_body_bytes": 200_000},
            "store": {"url": url},
        }
        with serving(args) as endpoint:
            yield endpoint

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_response_is_read_back_as_it_was_sent(self, server, stream):
        answer = respond(server, "Grüße 🌍", stream=stream, tools=[CLOCK], metadata={"a": "b"})
        sent = answer.events[-1]["response"] if stream else answer.json
        check_response(sent)
        assert sent["store"] is True
        assert server.send(f"/v1/responses/{sent['id']}").json == sent

    def test_each_way_to_continue_makes_the_prompt_that_sending_everything_makes(self, server):
        def turn(**body):
            answer = server.send("/v1/responses", {"tools": [CLOCK], **body})
            assert answer.status == 200, answer.text
            generation = server.backend.generations[-1]
            return answer.json, (generation.token_ids, [item.digest for item in generation.media])

        opening = [{"role": "user", "content": [IMAGE]}, user(f"Wait.{call('clock')}")]
        first, _ = turn(input=opening, instructions="Only for this turn.")
        call_id = first["output"][1]["call_id"]
        result = {"type": "function_call_output", "call_id": call_id, "output": "SAY(Noon.)END"}
        second, _ = turn(input=[result], previous_response_id=first["id"])
        assert second["previous_response_id"] == first["id"]

        whole = [*opening, *first["output"], result, *second["output"], user("Bye.")]
        _, expected = turn(input=whole)
        assert len(expected[1]) == 1
        listed = server.send(f"/v1/responses/{second['id']}/input_items?order=asc").json["data"]
        referred = [*map(reference, listed), {"id": second["output"][0]["id"]}, user("Bye.")]
        assert turn(input=referred)[1] == expected
        assert turn(input=[*listed, *second["output"], user("Bye.")])[1] == expected
        server.client.responses.delete(first["id"])
        assert turn(input="SAY(Bye.)END", previous_response_id=second["id"])[1] == expected

    def test_input_items_are_paged_and_fit_the_sdks_types(self, server):
        items = [
            {"role": "user", "content": [IMAGE], "id": "same"},
            {"type": "reasoning", "summary": [{"text": "Hm."}], "id": "same"},
            {"role": "assistant", "content": "Wait."},
            {"type": "function_call", "call_id": "a", "name": "clock"},
            {"type": "custom_tool_call", "call_id": "b", "name": "shout", "input": "HI"},
            {"type": "function_call_output", "call_id": "a", "output": "noon"},
            {"type": "custom_tool_call_output", "call_id": "b", "output": "SAY(Hi)END"},
        ]
        response_id = respond(server, input=items).json["id"]
        path, types = f"/v1/responses/{response_id}/input_items", [i.get("type") for i in items]
        listed = ResponseItemList.model_validate_json(server.send(path).text, strict=True)
        assert [item.type for item in listed.data[::-1]] == [t or "message" for t in types]
        assert (listed.last_id, listed.has_more) == ("same", False)
        paged = server.client.responses.input_items.list(response_id, limit=2, order="asc")
        assert len(paged.data) == 2
        assert [item.id for item in paged] == [item.id for item in listed.data[::-1]]
        for query in ("limit=101", "order=up", "after=nothing"):
            refusal = server.send(f"{path}?{query}")
            assert (refusal.status, refusal.error["param"]) == (400, query.partition("=")[0])

    def test_another_key_finds_no_trace_of_a_response(self, server):
        response, other = respond(server).json, Endpoint(server.url, OTHER_KEY)
        path = f"/v1/responses/{response['id']}"

        def attempts(endpoint):
            answers = [
                endpoint.send(path),
                endpoint.send(f"{path}/input_items"),
                respond(endpoint, previous_response_id=response["id"]),
                respond(endpoint, input=[reference(response["output"][0]), user("Hi")]),
            ]
            return [(answer.status, answer.json.get("error")) for answer in answers]

        with pytest.raises(openai.NotFoundError):
            other.client.responses.delete(response["id"])
        refusals = attempts(other)
        assert attempts(server) == [(200, None)] * 4
        server.client.responses.delete(response["id"])
        assert attempts(server) == refusals
        assert [(status, error["param"], error["code"]) for status, error in refusals] == [
            *[(404, None, "response_not_found")] * 2,
            (404, "previous_response_id", "previous_response_not_found"),
            (404, "input[0].id", "item_not_found"),
        ]

    def test_store_false_keeps_nothing(self, server):
        response = respond(server, store=False).json
        assert response["store"] is False
        assert server.send(f"/v1/responses/{response['id']}").status == 404

    def test_references_cannot_make_a_request_larger_than_a_body(self, server):
        bulky = {"type": "reasoning", "encrypted_content": "x" * 150_000}
        responses = [respond(server, input=[bulky, user("Hi")]).json for _ in range(2)]
        lists = [server.send(f"/v1/responses/{r['id']}/input_items").json for r in responses]
        references = [{"id": each["first_id"]} for each in lists]
        assert respond(server, input=references[:1]).status == 200
        assert respond(server, input=references).status == 413
        twice = respond(server, input=references[:1] * 2)
        assert (twice.status, twice.error["param"]) == (400, "input[1].id")

    def test_an_expired_response_is_a_404_that_names_the_setting(self, url):
        with storing(url=url, ttl_s=0.2) as server:
            response = respond(server).json
            assert response["store"] is True
            path = f"/v1/responses/{response['id']}"
            eventually(lambda: server.send(path).status == 404, timeout_s=10)
            assert "store.ttl_s (0.2 s)" in server.send(path).error["message"]

    def test_a_response_too_large_to_keep_says_so(self, url):
        with storing(url=url, max_bytes=500) as server:
            assert respond(server).json["store"] is False
            refusal = respond(server, store=True)
            assert (refusal.status, refusal.error["param"]) == (413, "store")
            *_, done, error, failed = respond(server, store=True, stream=True).events
            assert "store.max_bytes is 500" in error["message"]
            assert (failed["type"], failed["response"]["store"]) == ("response.failed", False)
            assert failed["response"]["output"] == [done["item"]]
