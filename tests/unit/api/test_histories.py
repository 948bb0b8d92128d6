"""Nothing that another provider or a tool left in a history gets a 400 on later turns."""

import json

import anthropic
import openai
import pytest
from anthropic.types import ContentBlockParam
from anthropic.types.beta import BetaContentBlockParam
from openai.types.beta.beta_response_input_item_param import BetaResponseInputItemParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam

from tests.unit.api.sdk_samples import CIPHERTEXT, IMAGE, samples

HI, SO = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So."}
NEXT = {"role": "user", "content": "SAY(Done.)END"}
NO_RESULT = "This call has no result"


def chat(agents, *messages, model="text", **fields):
    reply = agents.client.chat.completions.create(model=model, messages=messages, **fields)
    assert reply.choices[0].message.content == "Done."
    return agents.prompt(model)


def respond(agents, *items, model="text", **fields):
    assert agents.client.responses.create(model=model, input=items, **fields).output_text == "Done."
    return agents.prompt(model)


def message(agents, *turns, model="text", **fields):
    reply = agents.claude.beta.messages.create(model=model, max_tokens=9, messages=turns, **fields)
    assert reply.content[0].text == "Done."
    return agents.prompt(model)


def turn(role, *parts):
    return {"role": role, "content": list(parts)}


def text(words):
    return {"type": "text", "text": words}


def in_order(prompt, *pieces):
    places = [prompt.index(piece) for piece in pieces]
    return places == sorted(places)


def distinct(*hints):
    return list({repr(each): each for hint in hints for each in samples(hint)}.values())


def refusals(agents, path, bodies):
    answers = ((body, agents.send(path, {"model": "text"} | body)) for body in bodies)
    return {answer.text[:300] for _, answer in answers if answer.status != 200}


def test_every_item_in_openais_types_can_be_in_a_history(agents):
    items = distinct(ResponseInputItemParam, BetaResponseInputItemParam)
    assert len({item["type"] for item in items}) > 40
    bodies = ({"input": [HI, item, SO, NEXT]} for item in items)
    assert refusals(agents, "/v1/responses/input_tokens", bodies) == set()


def test_every_type_of_item_is_stored_and_makes_the_same_prompt_again(agents):
    items = {item["type"]: item for item in distinct(BetaResponseInputItemParam)}.values()
    first = agents.client.responses.create(model="text", input=[HI, *items, SO, NEXT])
    sent = agents.prompt()
    assert CIPHERTEXT not in sent
    assert "base64" not in sent
    assert respond(agents, NEXT, previous_response_id=first.id).startswith(
        sent[: sent.index("SAY(")]
    )
    listed = list(agents.client.responses.input_items.list(first.id))
    assert len(listed) == len(items) + 3


def test_every_message_in_openais_types_can_be_in_a_chat(agents):
    messages = distinct(ChatCompletionMessageParam)
    assert len(messages) > 12
    bodies = ({"messages": [HI, each, SO, NEXT]} for each in messages)
    assert refusals(agents, "/tokenize", bodies) == set()


@pytest.mark.parametrize("role", ["user", "assistant", "system"])
def test_every_block_in_anthropics_types_can_be_in_a_history(agents, role):
    blocks = distinct(ContentBlockParam, BetaContentBlockParam)
    assert len({block["type"] for block in blocks}) > 20
    # The samples have an image at every URL, which is no document.
    blocks = [
        block
        for block in blocks
        if "{'type': 'url'" not in repr(block) or "document" not in repr(block)
    ]
    bodies = ({"messages": [HI, SO, turn(role, block), HI, SO, NEXT]} for block in blocks)
    assert refusals(agents, "/v1/messages/count_tokens", bodies) == set()


@pytest.mark.parametrize("ask", [chat, respond, message])
@pytest.mark.parametrize("role", ["user", "assistant"])
def test_a_part_of_a_future_type_becomes_its_text_or_a_note(agents, ask, role):
    parts = {"type": "aside", "text": "By the way"}, {"type": "map", "image": {"port": "Oban"}}
    prompt = ask(agents, HI, turn(role, *parts), SO, NEXT)
    assert in_order(prompt, "By the way", '[map: {"image": {"port": "Oban"}}]', "So.")


@pytest.mark.parametrize(
    ("ask", "part", "note"),
    [
        (chat, {"type": "input_audio", "input_audio": {"data": "AA", "format": "wav"}}, "hear it"),
        (chat, {"type": "file", "file": {"file_id": "f", "filename": "a.pdf"}}, "file a.pdf"),
        (chat, {"type": "image_url", "image_url": {"url": IMAGE}}, "cannot see it"),
        (respond, {"type": "input_audio", "audio_url": "data:;base64,AA"}, "cannot hear it"),
        (respond, {"type": "input_image", "file_id": "f"}, "cannot open it"),
        (respond, {"type": "input_video", "video_url": "data:;base64,AA"}, "A video was here"),
        (message, {"type": "document", "source": {"type": "file", "file_id": "f"}}, "open it"),
        (message, {"type": "container_upload", "file_id": "f"}, "container_upload"),
    ],
)
def test_what_cannot_be_read_is_refused_in_a_question_and_a_note_later(agents, ask, part, note):
    with pytest.raises(
        (openai.BadRequestError, anthropic.BadRequestError), match=r"\[2\]\.content\[0\]"
    ):
        ask(agents, HI, SO, turn("user", part), NEXT)
    assert note in ask(agents, turn("user", part), SO, NEXT)


def test_a_screenshot_is_seen_by_a_vision_model_and_is_a_note_for_a_text_model(agents):
    click = {"type": "computer_call", "call_id": "c", "action": {"type": "click", "x": 7, "y": 9}}
    shot = {"type": "computer_screenshot", "image_url": IMAGE}
    items = [NEXT, click, {"type": "computer_call_output", "call_id": "c", "output": shot}]
    fields = {"input": items, "reasoning": {"effort": "none"}}
    assert agents.client.responses.create(model="auto", **fields).model == "vision"
    assert len(agents.backend.generations[-1].media) == 1
    assert (
        agents.client.responses.create(model="text", **fields).media_edits["images_replaced"] == 1
    )
    assert in_order(agents.prompt(), '"x": 7', "<tool_response>\n[An image was here")


@pytest.mark.parametrize(("sent", "read"), [("Count the ships.",) * 2, (CIPHERTEXT, "Encrypted")])
def test_a_sub_agent_gets_its_task(agents, sent, read):
    content = [
        {"type": "input_text", "text": "SAY(Done.)END Payload:"},
        {"type": "encrypted_content", "encrypted_content": sent},
    ]
    task = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": content}
    prompt = respond(agents, task)
    assert in_order(prompt, "user\n", "/root", "Payload:", read)
    assert CIPHERTEXT not in prompt


def test_items_of_other_providers_become_notes_in_their_places(agents):
    search = {"type": "web_search_call", "id": "ws_1", "action": {"query": "tides"}}
    prompt = respond(
        agents,
        {"type": "compaction", "encrypted_content": "opaque"},
        {"type": "item_reference", "id": "rs_68af"},
        {"type": "item_reference", "id": "msg_68af"},
        {"type": "reasoning", "summary": [], "encrypted_content": "beamsplit.1.?"},
        search,
        {"type": "local_shell_call", "call_id": "a", "action": {"command": ["ls"]}},
        {"type": "function_call_output", "call_id": "a", "output": {"content": "a.txt"}},
        NEXT,
        {"type": "additional_tools", "tools": [{"type": "sextant"}]},
        {"type": "forecast", "status": {"wind": 4}},
    )
    notes = (
        "a summary",
        "Another server",
        'assistant\n[web_search_call: {"action": {"query": "tides',
    )
    assert in_order(prompt, *notes, '"name": "local_shell"', "a.txt", '"wind": 4')
    assert "opaque" not in prompt
    with pytest.raises(openai.NotFoundError):
        respond(agents, HI, {"type": "item_reference", "id": "msg_68af"})


def test_a_configuration_update_changes_the_effort_the_format_and_the_tools(agents):
    def function(name):
        return {"type": "function", "name": name}

    def offered(*changes):
        updates = ({"type": "configuration_update", "tools": change} for change in changes)
        prompt = respond(agents, *updates, NEXT, tools=[function("tide"), function("wind")])
        return [name for name in ("tide", "wind", "moon") if f'"{name}"' in prompt]

    swap = {"remove": [function("tide")], "add": [{"definition": function("moon")}]}
    assert offered(swap) == ["wind", "moon"]
    assert offered(swap, {"replace": [{"reference": function("tide")}]}) == ["tide"]
    assert offered({"replace": []}) == []

    schema = {"type": "json_schema", "name": "a", "schema": {"enum": ["harbour"]}}
    update = {"reasoning": {"effort": "none"}, "text": {"format": schema}}
    items = [{"type": "configuration_update", **update}, NEXT]
    first = agents.client.responses.create(model="text", input=items)
    assert respond(agents, NEXT, previous_response_id=first.id).endswith("</think>\n\n")
    assert "harbour" in agents.backend.generations[-1].grammar.llguidance


def test_the_text_around_a_server_tool_is_kept(agents):
    used = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"id": "tides"}}
    page = {"type": "web_search_result", "title": "Oban", "encrypted_content": "EqQB"}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]}
    prompt = message(agents, HI, turn("assistant", used, found, text("At noon.")), NEXT)
    assert in_order(prompt, '{"id": "tides"}', "Oban", "At noon.")
    assert "EqQB" not in prompt


def test_a_sentence_that_a_citation_cut_is_whole_again(agents):
    cited = text("at noon") | {"citations": [{"type": "char_location", "cited_text": "12:00"}]}
    prompt = message(agents, HI, turn("assistant", text("It is "), cited, text(".")), NEXT)
    assert "It is at noon." in prompt


def test_a_summary_stands_for_what_came_before_it(agents):
    summary = {"type": "compaction", "content": "They sailed."}
    old = {"role": "user", "content": "Long ago"}
    prompt = message(agents, old, turn("assistant", summary, text("Then")), NEXT)
    assert in_order(prompt, "user\nA summary", "They sailed.", "assistant\nThen")
    assert "Long ago" not in prompt
    assert "Long ago" in message(agents, old, turn("assistant", summary | {"content": None}), NEXT)
    paused = turn("assistant", summary | {"content": NEXT["content"]})
    message(agents, old, paused)
    assert not agents.backend.generations[-1].continues_prompt


def test_a_tool_that_is_no_longer_offered_may_still_be_named(agents):
    use = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "tide"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": found}
    assert "tide is not available" in message(
        agents, NEXT, turn("assistant", use), turn("user", result)
    )


def test_calls_and_results_need_not_match_in_earlier_turns(agents):
    arguments = {"port": "Oban"}
    call = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    prompts = [
        chat(
            agents,
            *(HI, {"role": "assistant", "tool_calls": [call]}),
            *({"role": "tool", "tool_call_id": "z", "content": "4 m"}, NEXT),
        ),
        respond(
            agents,
            *(HI, {"type": "function_call", "call_id": "a", **call["function"]}),
            *({"type": "function_call_output", "call_id": "z", "output": "4 m"}, NEXT),
        ),
        message(
            agents,
            *(
                HI,
                turn(
                    "assistant", {"type": "tool_use", "id": "a", "name": "tide", "input": arguments}
                ),
            ),
            *(turn("user", {"type": "tool_result", "tool_use_id": "z", "content": "4 m"}), NEXT),
            thinking={"type": "adaptive"},
        ),
    ]
    assert len(set(prompts)) == 1
    assert in_order(prompts[0], '"arguments": {"port": "Oban"}', NO_RESULT, "earlier call", "4 m")


@pytest.mark.parametrize("result", [[{"port": "Oban"}, {"port": "Wick"}], [4, 2], 4.25])
def test_a_tools_result_may_be_any_json(agents, result):
    call = {"id": "a", "type": "function", "function": {"name": "tides", "arguments": "{}"}}
    answered = {"role": "tool", "tool_call_id": "a", "content": result}
    prompt = chat(agents, HI, {"role": "assistant", "tool_calls": [call]}, answered, NEXT)
    assert json.dumps(result) in prompt


def test_chat_keeps_refusals_custom_calls_and_spare_results(agents):
    custom = {"id": "a", "type": "custom", "custom": {"name": "shout", "input": "AHOY"}}
    results = [{"role": "tool", "content": content} for content in ({"heard": 1}, "Twice")]
    refusal = {"role": "assistant", "refusal": "I will not."}
    prompt = chat(
        agents, HI, {"role": "assistant", "tool_calls": [custom]}, *results, refusal, NEXT
    )
    assert in_order(prompt, '{"input": "AHOY"}', '{"heard": 1}', "Twice", "I will not.")


def test_media_that_cannot_be_decoded_is_refused_in_a_question_and_a_note_later(agents):
    broken = {"type": "input_image", "image_url": "data:image/png;base64,bm8="}
    damaged = {"type": "input_file", "file_data": "data:application/pdf;base64,JVBERi0xLjcKAAE="}
    asked = turn("user", broken, {"type": "input_image", "image_url": IMAGE}, broken)
    call = {"type": "function_call", "call_id": "a", "name": "open"}
    output = {"type": "function_call_output", "call_id": "a", "output": [damaged]}
    fields = {"model": "vision", "reasoning": {"effort": "none"}}
    response = agents.client.responses.create(input=[asked, SO, NEXT, call, output], **fields)
    assert (response.output_text, response.media_edits["images_replaced"]) == ("Done.", 3)
    assert len(agents.backend.generations[-1].media) == 1
    assert agents.prompt("vision").count("was here, but it cannot be read: ") == 3
    with pytest.raises(openai.BadRequestError, match=r"input\[2\]\.content\[0\]"):
        agents.client.responses.create(input=[asked, SO, turn("user", broken)], **fields)
