"""A loopback server that speaks TGI 2.0 or 3.x, quirks included, with a real model behind it."""

import inspect
import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jsonschema
import llguidance
import llguidance.hf
import torch
import transformers

from tests.conftest import _with_nulls
from tests.servers import eventually
from tests.support.downloads import SMOLLM

VERSIONS = {"2.0.4": "tgi-openapi-2.0.4.json", "3.3.7": "tgi-openapi.json"}
STATUSES = {"validation": 422, "overloaded": 429, "generation": 424}
MAX_BODY_BYTES = 2_000_000


class Refusal(Exception):
    def __init__(self, kind, message):
        self.body = {"error": message, "error_type": kind}


@cache
def _loaded(source):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    return transformers.AutoTokenizer.from_pretrained(source), model


@cache
def _vocabulary(source):
    return llguidance.hf.from_tokenizer(_loaded(source)[0])


@dataclass
class FakeTgi:
    version: str
    source: str = SMOLLM
    max_input: int = 4095
    max_total: int = 4096
    key: str | None = None
    healthy: bool = True
    script: list | None = None
    """Said in place of the model: text, a `Refusal`, an `Event` to await, or None to hang up."""
    requests: list = field(default_factory=list)
    prompts: list = field(default_factory=list)
    """The token ids that the model was given."""
    sent: list = field(default_factory=list)
    """Each reply's body, with the name of its schema."""
    running: set = field(default_factory=set)
    url: str = ""

    def __post_init__(self):
        self.tokenizer, self._model = _loaded(str(self.source))
        self.old = self.version.startswith("2")
        self._lock, self._dropping = threading.Lock(), False
        accepted = inspect.signature(self._model.forward).parameters
        self._cache_key = "cache" if "cache" in accepted else "past_key_values"

    def assert_replies_fit(self, public_data):
        spec = json.loads((public_data / "specs" / VERSIONS[self.version]).read_text())
        components = _with_nulls(spec["components"])
        assert self.sent
        for name, body in self.sent:
            schema = {"$ref": f"#/components/schemas/{name}", "components": components}
            jsonschema.Draft202012Validator(schema).validate(body)

    def drop_replies(self):
        """Ends the replies in progress. Without Serve, nothing notices that a client has gone."""
        self._dropping = True
        eventually(lambda: not self.running)
        self._dropping = False

    def info(self):
        info = {"model_id": str(self.source), "version": self.version, "max_best_of": 2}
        info |= {"max_stop_sequences": 4, "max_total_tokens": self.max_total}
        info |= {"max_concurrent_requests": 128, "validation_workers": 2}
        info |= {"max_client_batch_size": 4}
        if not self.old:
            return info | {"max_input_tokens": self.max_input, "router": "text-generation-router"}
        info |= {"model_dtype": "torch.float32", "model_device_type": "cpu"}
        info |= {"waiting_served_ratio": 0.3, "max_waiting_tokens": 20}
        return info | {"max_input_length": self.max_input, "max_batch_total_tokens": 16000}

    def tokenize(self, inputs):
        encoding = self.tokenizer.backend_tokenizer.encode(inputs)
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        return [{"id": i, "text": inputs[a:b], "start": a, "stop": b} for i, (a, b) in spans]

    def whole(self, body):
        count = body["parameters"].get("best_of", 1)
        tries = [list(self.events(body, stream=False)) for _ in range(count)]
        tries.sort(key=lambda events: -sum(e["token"]["logprob"] for e in events) / len(events))
        best, *others = map(_folded, tries)
        text = best.pop("generated_text")
        return {"generated_text": text, "details": best | {"best_of_sequences": others}}

    def events(self, body, stream):
        wish, ids = body["parameters"], [token["id"] for token in self.tokenize(body["inputs"])]
        limit = wish.get("max_new_tokens", 100 if self.old else self.max_total - len(ids))
        self._validate(wish, len(ids), limit, stream)
        self.prompts.append(ids)
        made, shown = [], ""
        for token_id, logprobs in self._scripted() if self.script else self._decoded(ids, wish):
            made.append(token_id)
            text = self.tokenizer.decode(made)
            piece = "" if text.endswith("\ufffd") else text[len(shown) :]
            shown += piece
            event = {"index": len(made), "token": self._token(token_id, logprobs) | {"text": piece}}
            if rivals := wish.get("top_n_tokens"):
                best = logprobs.topk(rivals).indices.tolist()
                event["top_tokens"] = [self._token(rival, logprobs) for rival in best]
            endings = {
                "length": len(made) == limit,
                "eos_token": token_id == self.tokenizer.eos_token_id,
                "stop_sequence": shown.endswith(tuple(wish.get("stop", []))),
            }
            if not (reason := next((name for name, met in endings.items() if met), None)):
                yield event | {"generated_text": None, "details": None}
                continue
            details = {"finish_reason": reason, "generated_tokens": len(made), "seed": None}
            details |= {} if self.old else {"input_length": len(ids)}
            text = self.tokenizer.decode(made, skip_special_tokens=True)
            yield event | {"generated_text": text, "details": details}
            return

    def _validate(self, wish, length, limit, stream):
        best_of, grammar = wish.get("best_of", 1), wish.get("grammar", {})
        counted = limit if self.old else min(limit, 1024)
        rules = {
            "`temperature` must be strictly positive": wish.get("temperature", 1) > 0,
            "`top_p` must be > 0.0 and < 1.0": 0 < wish.get("top_p", 0.5) < 1,
            "`top_k` must be strictly positive": wish.get("top_k", 1) > 0,
            "`max_new_tokens` must be strictly positive": limit > 0,
            "`stop` supports up to 4 stop sequences": len(wish.get("stop", [])) <= 4,
            "`best_of` must be > 0 and <= 2": 0 < best_of <= 2,
            "`best_of` != 1 is not supported when streaming tokens": best_of == 1 or not stream,
            "you must use sampling when `best_of` is > 1": best_of == 1 or _samples(wish),
            "`seed` must not be set when `best_of` > 1": best_of == 1 or "seed" not in wish,
            "`top_n_tokens` must be >= 0 and <= 5": wish.get("top_n_tokens", 0) <= 5,
            "`inputs` tokens + `max_new_tokens` is too many": length + counted <= self.max_total,
            f"`inputs` must have less than {self.max_input} tokens": length <= self.max_input,
            "grammar is not valid: it must have a 'properties' field": (
                self.old or grammar.get("type") != "json" or "properties" in grammar["value"]
            ),
        }
        for rule, kept in rules.items():
            if not kept:
                raise Refusal("validation", f"Input validation error: {rule}")

    def _token(self, token_id, logprobs):
        return {
            "id": token_id,
            "text": self.tokenizer.decode([token_id]),
            "logprob": float(logprobs[token_id]),
            "special": token_id in self.tokenizer.added_tokens_decoder,
        }

    def _scripted(self):
        for step in self.script:
            if isinstance(step, Refusal):
                raise step
            if step is None:
                return
            if isinstance(step, threading.Event):
                step.wait(30)
                continue
            for token_id in self.tokenizer.encode(step, add_special_tokens=False):
                yield token_id, torch.zeros(len(self.tokenizer))

    def _decoded(self, ids, wish):
        random = torch.Generator()
        random.manual_seed(wish.get("seed", random.seed()))
        matcher, steps = self._matcher(wish.get("grammar")), _processors(wish)
        seen, fresh, past = torch.tensor([ids]), torch.tensor([ids]), None
        while not self._dropping:
            with self._lock, torch.no_grad():
                output = self._model(fresh, logits_to_keep=1, **{self._cache_key: past})
            scores, past = output.logits[:, -1], getattr(output, self._cache_key)
            for token_id in seen[0, len(ids) :]:
                scores[0, token_id] -= wish.get("frequency_penalty", 0)
            if matcher:
                allowed = torch.tensor(list(matcher.compute_logit_bias())[: scores.shape[1]])
                scores[0, allowed == 0] = -torch.inf
            logprobs = steps(seen, scores).log_softmax(-1)
            if _samples(wish):
                fresh = torch.multinomial(logprobs.exp(), 1, generator=random)
            else:
                fresh = logprobs.argmax(-1, keepdim=True)
            seen = torch.cat([seen, fresh], 1)
            if matcher:
                matcher.consume_token(int(fresh))
            yield int(fresh), logprobs[0]

    def _matcher(self, grammar):
        if grammar is None:
            return None
        matcher = llguidance.LLMatcher
        if grammar["type"] == "regex":
            text = matcher.grammar_from_regex(grammar["value"])
        else:
            text = matcher.grammar_from_json_schema(
                grammar["value"], {"whitespace_flexible": False}
            )
        return matcher(_vocabulary(str(self.source)), text)


def _samples(wish):
    narrowed = wish.get("temperature", 1) != 1 or "top_k" in wish or "top_p" in wish
    return wish.get("do_sample", False) or narrowed


def _processors(wish):
    kinds = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
    }
    return transformers.LogitsProcessorList(kinds[key](wish[key]) for key in kinds if key in wish)


def _folded(events):
    last, tokens = events[-1], [event["token"] for event in events]
    details = {key: value for key, value in last["details"].items() if key != "input_length"}
    if "top_tokens" in last:
        details["top_tokens"] = [event["top_tokens"] for event in events]
    return details | {"generated_text": last["generated_text"], "prefill": [], "tokens": tokens}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        tgi = self.server.tgi
        if self.path == "/info":
            self._json(200, "Info", tgi.info())
        elif self.path != "/health":
            self._head(404)
        elif tgi.healthy:
            self._head(200)
        else:
            self._json(503, "ErrorResponse", Refusal("healthcheck", "unhealthy").body)

    def do_POST(self):
        tgi, content = self.server.tgi, self.rfile.read(int(self.headers["Content-Length"]))
        if tgi.key and self.headers["Authorization"] != f"Bearer {tgi.key}":
            return self._head(401)
        if len(content) > MAX_BODY_BYTES:
            self._head(413, "text/plain")
            return self.wfile.write(b"length limit exceeded")
        body = json.loads(content)
        if self.path == "/tokenize":
            return self._json(200, "TokenizeResponse", tgi.tokenize(body["inputs"]))
        tgi.requests.append(body)
        tgi.running.add(self)
        try:
            with suppress(ConnectionError):
                return {"/generate": self._whole, "/generate_stream": self._stream}[self.path](body)
        finally:
            tgi.running.remove(self)

    def _whole(self, body):
        try:
            self._json(200, "GenerateResponse", self.server.tgi.whole(body))
        except Refusal as refusal:
            self._json(STATUSES[refusal.body["error_type"]], "ErrorResponse", refusal.body)

    def _stream(self, body):
        tgi = self.server.tgi
        lead = b"data:" if tgi.old else b"data: "
        self._head(200, "text/event-stream")
        self.wfile.write(b":\n\n")
        try:
            for event in tgi.events(body, stream=True):
                self.wfile.write(lead + self._recorded("StreamResponse", event) + b"\n\n")
        except Refusal as refusal:
            self.wfile.write(lead + self._recorded("ErrorResponse", refusal.body) + b"\n\n")

    def _head(self, status, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def _json(self, status, schema, body):
        self._head(status)
        self.wfile.write(self._recorded(schema, body))

    def _recorded(self, schema, body):
        self.server.tgi.sent.append((schema, body))
        return json.dumps(body, ensure_ascii=False).encode()


@contextmanager
def listening(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def fake_tgi(version, port=0, **options):
    tgi = FakeTgi(version, **options)
    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    server.tgi = tgi
    with listening(server) as address:
        tgi.url = f"http://{address}"
        try:
            yield tgi
        finally:
            tgi.drop_replies()


def tgi_model(tgi, **engine_args):
    engine_args = {"endpoint": tgi.url, **engine_args}
    return {"name": "text", "source": str(tgi.source), "engine": "tgi", "engine_args": engine_args}
