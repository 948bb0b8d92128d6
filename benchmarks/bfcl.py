"""Forced tool calls on a sample of BFCL's `simple_python`: Beamsplit on vLLM beside bare vLLM."""

import argparse
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jsonschema

from beamsplit.prompts.tools.generic import FORCED, INSTRUCTIONS
from benchmarks import servers
from benchmarks.load import Json
from benchmarks.results import merged_into
from benchmarks.servers import VLLM, running
from tests.servers import ROOT, Answer, Endpoint
from tests.support.downloads import downloaded

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CLIENTS = 25
REQUEST = {
    "model": "text",
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "temperature": 0,
    "max_tokens": 128,
}
TYPES = {"dict": "object", "float": "number", "tuple": "array"}

# SmolLM2's own template ignores tools. Bare vLLM gets Beamsplit's words in their place, with an
# example in the form that its grammar forces, and JSON spaced as the model would write it.
EXAMPLE = (
    '[{"name": "function_name", "parameters": {"argument1": "value1", "argument2": "value2"}}]'
)
TEMPLATE = (
    "<|im_start|>system\n"
    + INSTRUCTIONS.format(tools="{{ (tools or []) | tojson }}", example=EXAMPLE, rule=FORCED)
    + "<|im_end|>\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\\n' }}"
)
BARE = {
    "variables": {"VLLM_ENFORCE_STRICT_TOOL_CALLING": "0"},
    "chat_template": TEMPLATE,
    "enable_auto_tool_choice": True,
    "tool_call_parser": "hermes",
    "structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True},
}


def sample(folder: Path, size: int, seed: int) -> list[Json]:
    def lines(name: str) -> list[Json]:
        return [json.loads(line) for line in (folder / name).read_text().splitlines()]

    answers = {line["id"]: line["ground_truth"][0] for line in lines("simple-answers.jsonl")}
    cases = []
    for line in random.Random(seed).sample(lines("simple.jsonl"), size):
        (function,) = line["function"]
        # OpenAI's API allows no dot in a name, and BFCL's own harness replaces them too.
        name, schema = function["name"].replace(".", "_"), json_schema(function["parameters"])
        function |= {"name": name, "parameters": schema}
        (wanted,) = answers[line["id"]].values()
        cases.append({"messages": line["question"][0], "function": function, "wanted": wanted})
    return cases


def json_schema(node: Json) -> Json:
    """BFCL spells types as Python does. Both servers get JSON Schema's names."""
    schema = dict(node)
    if (kind := schema.pop("type", "any")) != "any":
        schema = {"type": TYPES.get(kind, kind), **schema}
    if "properties" in schema:
        schema["properties"] = {k: json_schema(v) for k, v in schema["properties"].items()}
    if "items" in schema:
        schema["items"] = json_schema(schema["items"])
    return schema


def matches(given: Any, wanted: Any) -> bool:
    """BFCL's rules: a key lists its right values, with "" if it may be left out, and strings
    are compared without case, spaces or punctuation."""
    if isinstance(wanted, dict):
        return (
            isinstance(given, dict)
            and given.keys() <= wanted.keys()
            and all(
                any(matches(given[key], right) for right in rights)
                if key in given
                else "" in rights
                for key, rights in wanted.items()
            )
        )
    if isinstance(wanted, list):
        same_length = isinstance(given, list) and len(given) == len(wanted)
        return same_length and all(map(matches, given, wanted))
    if isinstance(wanted, str):
        return isinstance(given, str) and _plain(given) == _plain(wanted)
    return isinstance(given, bool) == isinstance(wanted, bool) and given == wanted


def _plain(text: str) -> str:
    return re.sub(r"[ ,./\-_*^]", "", text).lower().replace("'", '"')


def grade(case: Json, answer: Answer) -> str:
    """The furthest that a reply gets: refused, cut short, invalid, valid or right."""
    if answer.status != 200:
        return "refused"
    choice = answer.json["choices"][0]
    if choice["finish_reason"] == "length":
        return "cut short"
    try:
        (call,) = choice["message"].get("tool_calls") or []
        arguments = json.loads(call["function"]["arguments"])
        jsonschema.validate(arguments, case["function"]["parameters"])
    except (ValueError, jsonschema.ValidationError):
        return "invalid"
    if call["function"]["name"] != case["function"]["name"]:
        return "invalid"
    return "right" if matches(arguments, case["wanted"]) else "valid"


def score(url: str, cases: list[Json]) -> dict[str, int]:
    endpoint = Endpoint(url)

    def graded(case: Json) -> str:
        tools = [{"type": "function", "function": case["function"]}]
        answer = endpoint.chat(messages=case["messages"], tools=tools, **REQUEST)
        outcome = grade(case, answer)
        shown = answer.json["choices"][0]["message"] if answer.status == 200 else answer.text
        print(f"  {url} {outcome}: {shown}", flush=True)
        return outcome

    with ThreadPoolExecutor(CLIENTS) as pool:
        grades = list(pool.map(graded, cases))
    valid = grades.count("valid") + grades.count("right")
    return {
        "refused": grades.count("refused"),
        "cut short": grades.count("cut short"),
        "finished": valid + grades.count("invalid"),
        "schema-valid": valid,
        "right": grades.count("right"),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.bfcl", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds simple.jsonl and simple-answers.jsonl")
    parser.add_argument("--sample", type=int, default=100, help="default: 100")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--out", type=Path, default=ROOT / "docs", help="default: docs")
    flags = parser.parse_args()
    try:
        cases = sample(flags.folder, flags.sample, flags.seed)
    except (OSError, ValueError) as error:
        parser.error(f"cannot take {flags.sample} cases from {flags.folder}: {error}")

    model = servers.vllm_model("text", downloaded(MODEL))
    ours, bare = servers.beamsplit(VLLM, [model], {}), servers.bare_vllm(VLLM, model, **BARE)
    # Nothing is timed, so the two run at once.
    with running(beamsplit=ours, vllm=bare) as up, ThreadPoolExecutor() as pool:
        scores = {name: pool.submit(score, server.url, cases) for name, server in up.items()}
    result = {"sample": flags.sample, "seed": flags.seed, "versions": servers.versions(VLLM)}
    result |= {name: counts.result() for name, counts in scores.items()}
    merged_into(flags.out / "performance.json", "bfcl", result)
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
