"""`truncation: "auto"`, and the count of a request's input tokens."""

import re
from itertools import pairwise

import openai
import pytest

from beamsplit.prompts.prompter import Prompter
from tests.pictures import data_url, encoded, scene

CONTEXT = 4000
ASKED = {"role": "user", "content": "SAY(Done.)END"}


def turns(count, words=8):
    roles = ("user", "assistant")
    return [
        {"role": r, "content": f"<{r}{n}>" + " ebb" * words} for n in range(count) for r in roles
    ]


def rounds(count):
    for n in range(count):
        calls = [f"{n}a", f"{n}b"]
        yield from ({"type": "function_call", "call_id": c, "name": f"call{c}"} for c in calls)
        for call in reversed(calls):
            yield {"type": "function_call_output", "call_id": call, "output": f"result{call}"}


def picture(seed):
    image = {"type": "input_image", "image_url": data_url(encoded(scene(seed, (448, 448))))}
    return {"role": "user", "content": [image, {"type": "input_text", "text": f"<user{seed}>"}]}


def respond(agents, items, model="short", **fields):
    fields = {"truncation": "auto", "max_output_tokens": 100, "store": False} | fields
    return agents.client.responses.create(model=model, input=items, **fields)


def numbers(agents, label, model="short"):
    return [int(n) for n in re.findall(rf"{label}(\d+)", agents.prompt(model))]


def test_a_prompt_that_fits_is_left_whole(agents):
    items = [*turns(35), ASKED]
    response = respond(agents, items)
    assert (response.truncation, response.output_text) == ("auto", "Done.")
    assert response.usage.input_tokens > 0.9 * CONTEXT
    assert respond(agents, items, truncation="disabled").truncation == "disabled"
    assert len({generation.token_ids for generation in agents.backend.generations[-2:]}) == 1


@pytest.mark.parametrize(("limit", "room"), [(100, 100), (2000, 2000), (None, CONTEXT // 8)])
def test_the_oldest_turns_go_and_the_instructions_stay(agents, limit, room):
    first, late = ({"role": "developer", "content": text} for text in ("Be kind.", "Use metres."))
    items = [first, *turns(200), ASKED]
    items.insert(5, late)
    response = respond(agents, items, instructions="Be brief.", max_output_tokens=limit)
    assert response.output_text == "Done."
    assert 0.65 * (CONTEXT - room) < response.usage.input_tokens <= CONTEXT - room
    kept = numbers(agents, "<user")
    assert kept == numbers(agents, "<assistant") == list(range(kept[0], 200))
    assert all(text in agents.prompt() for text in ("Be brief.", "Be kind.", "Use metres."))
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        respond(agents, items, truncation="disabled")


def test_a_long_tool_loop_keeps_its_task_and_whole_rounds(agents):
    assert respond(agents, [*turns(3), ASKED, *rounds(100)]).output_text == "Done."
    calls = numbers(agents, "call")
    assert calls == numbers(agents, "result") == [n for n in range(calls[0], 100) for _ in "ab"]
    assert numbers(agents, "<user") == []
    assert "earlier call" not in agents.prompt()


def test_a_reminder_on_every_turn_does_not_fill_the_context(agents):
    reminder = {"role": "developer", "content": "Mind the time."}
    items = [each for item in turns(500) for each in (item, reminder)]
    assert respond(agents, [*items, ASKED]).output_text == "Done."
    assert numbers(agents, "<user")[-3:] == [497, 498, 499]


def test_a_last_turn_that_cannot_fit_is_still_refused(agents):
    with pytest.raises(openai.BadRequestError) as refusal:
        respond(agents, [*turns(5), {"role": "user", "content": "a" * CONTEXT}])
    assert refusal.value.code == "context_length_exceeded"


def test_most_prompts_of_a_growing_session_extend_the_one_before(agents):
    history, prompts = turns(120), []
    for count in range(40, 120):
        respond(agents, history[: 2 * count + 1], max_output_tokens=1)
        prompts.append(agents.prompt())
    breaks = sum(not later.startswith(earlier) for earlier, later in pairwise(prompts))
    assert 0 < breaks <= len(prompts) // 5


@pytest.mark.parametrize("count", [100, 10_000])
def test_the_text_that_is_rendered_does_not_grow_with_the_history(agents, monkeypatch, count):
    rendered, build = [], Prompter.build

    def counting(self, conversation, *arguments, **options):
        rendered.append(len(conversation.messages))
        return build(self, conversation, *arguments, **options)

    monkeypatch.setattr(Prompter, "build", counting)
    answer = agents.send(
        "/v1/responses", {"model": "short", "truncation": "auto", "input": [*turns(count), ASKED]}
    )
    assert answer.status == 200
    assert sum(rendered) < 15 * 2 * len(numbers(agents, "<user"))


def test_images_are_counted_and_old_ones_go_before_new_ones_shrink_away(agents):
    items = [each for n in range(40) for each in (picture(n), turns(1, 60)[1])][:-1]
    response = respond(agents, items, "vision", max_output_tokens=5)
    generation, kept = agents.backend.generations[-1], numbers(agents, "<user", "vision")
    assert response.usage.input_tokens == generation.prompt_tokens <= 2000 - 5
    assert kept == list(range(40 - len(generation.media), 40))
    assert len(kept) > 2
    assert min(image.tokens for image in generation.media) > 64


def test_a_stored_conversation_is_cut_for_the_model_but_kept_whole(agents):
    first = respond(agents, [*turns(100), ASKED], store=True)
    respond(agents, [ASKED], "text", previous_response_id=first.id)
    assert numbers(agents, "<user", "text") == list(range(100))


@pytest.mark.parametrize(
    "fields",
    [
        {"model": "text", "input": "Hi", "instructions": "Be brief.", "tools": [{"name": "tide"}]},
        {"model": "vision", "input": [picture(1), ASKED]},
        {"model": "short", "input": [*turns(100), ASKED], "truncation": "auto"},
    ],
    ids=lambda fields: fields["model"],
)
def test_input_tokens_counts_what_a_response_reads_and_wakes_no_model(agents, fields):
    earlier = agents.client.responses.create(model="text", input=[ASKED]).id
    read = agents.client.responses.create(previous_response_id=earlier, **fields).usage
    generations = len(agents.backend.generations)
    count = agents.client.responses.input_tokens.count(previous_response_id=earlier, **fields)
    assert (count.object, count.input_tokens) == ("response.input_tokens", read.input_tokens)
    assert len(agents.backend.generations) == generations


def test_a_count_may_be_above_the_context(agents):
    count = agents.client.responses.input_tokens.count(model="short", input=turns(100))
    assert count.input_tokens > 2 * CONTEXT
