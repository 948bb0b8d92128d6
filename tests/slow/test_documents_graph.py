"""PDFs and a long session of screenshots, on a running graph with real engines."""

import re
from itertools import pairwise

import pytest

from beamsplit.settings import MIB
from tests.pictures import asking, image_part, scene
from tests.servers import beamsplit_serve, write_config
from tests.support.downloads import SMOLVLM, downloaded
from tests.support.pdfs import file_part, pdf, scanned
from tests.tiny import tiny_checkpoint

NO_CPU = {"resources": {"cpus": 0}}
# Small enough to fill early in a session, so that any later growth is a leak.
CACHE_BYTES = 32 * MIB
TURNS = 300


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    def model(name, source, media, **engine_args):
        engine_args |= {"threads": 1, "prefix_cache_bytes": CACHE_BYTES}
        stated = {"source": str(source), "media": media, "engine_args": engine_args}
        return {"name": name, "engine": "transformers", **stated, **NO_CPU}

    one_tile = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    tiny, agent = tiny_checkpoint("qwen2-vl"), {"image_history": True, "cache_bytes": CACHE_BYTES}
    models = [
        # Its replica has room for no page, so it must ask for the pixels of a cached one.
        model("vision", downloaded(SMOLVLM), {"cache_bytes": 1}, mm_processor_kwargs=one_tile),
        model("agent", tiny, agent | {"max_image_tokens": 160}),
    ]
    args = {"models": models, "ingress": NO_CPU, "media": NO_CPU | {"cache_bytes": CACHE_BYTES}}
    config = write_config(tmp_path_factory.mktemp("graph"), args)
    # By default glibc keeps large freed buffers, so a process can step up once as if it leaked.
    with beamsplit_serve("--config", config, MALLOC_MMAP_THRESHOLD_=str(128 * 1024)) as server:
        yield server


def replicas(endpoint):
    titled = {" ".join(process.cmdline()): process for process in endpoint.process.family()}
    names = {re.match(r"ray::ServeReplica:\w+:([\w-]+)", title): p for title, p in titled.items()}
    return {match[1]: process for match, process in names.items() if match}


def test_smolvlm_reads_a_word_from_a_scan_and_a_second_question_renders_nothing(endpoint):
    def word_in(file):
        messages = asking("What word is written on the page?", file_part(file))
        answer = endpoint.chat(model="vision", messages=messages, max_tokens=16, temperature=0)
        return answer.json["choices"][0]["message"]["content"].upper()

    def workers_cpu_s():
        return replicas(endpoint)["media"].cpu_times().children_user

    def on_its_side(canvas):
        canvas.setPageRotation(90)
        canvas.drawInlineImage(scanned("HORSE").rotate(90, expand=True), 0, 0, 792, 612)

    assert "HORSE" in word_in(pdf(on_its_side))
    before = workers_cpu_s()
    assert "TIGER" in word_in(pdf(scanned("TIGER")))
    after = workers_cpu_s()
    assert "TIGER" in word_in(pdf(scanned("TIGER")))
    assert before < after == workers_cpu_s()


def test_a_bad_pdf_leaves_the_media_replica_running(endpoint):
    replica = replicas(endpoint)["media"].pid
    answer = endpoint.chat(model="vision", messages=asking("?", file_part(pdf("A", encrypt="b"))))
    assert (answer.status, "encrypted" in answer.error["message"]) == (400, True)
    assert replicas(endpoint)["media"].pid == replica


def test_a_session_of_300_screenshots_ends_in_flat_memory_and_mostly_extends_its_prompt(endpoint):
    messages, usages, memory = [], [], []
    watched = {name: p for name, p in replicas(endpoint).items() if name != "vision"}
    for turn in range(TURNS):
        messages += asking("Next.", image_part(scene(turn, (640, 400)), "JPEG"))
        answer = endpoint.chat(model="agent", messages=messages, max_tokens=1).json
        messages.append({"role": "assistant", "content": "Click."})
        usages.append(answer["usage"])
        memory.append({name: p.memory_info().rss / MIB for name, p in watched.items()})
    assert answer["media_edits"] == {"images_shrunk": 16, "images_replaced": 280, "pages_unread": 0}

    # The engine reuses only a true prefix, less the few tokens of its last partial block.
    extending = sum(
        after["prompt_tokens_details"]["cached_tokens"] > before["prompt_tokens"] - 32
        for before, after in pairwise(usages)
    )
    print(f"\n{extending} of {TURNS} turns reused the prompt before")
    assert extending >= 0.8 * TURNS
    assert set(watched) == {"ingress", "media", "agent"}
    peaks = {
        name: [round(max(each[name] for each in memory[at : at + 100])) for at in (0, 100, 200)]
        for name in watched
    }
    print(f"Peak MiB in each hundred turns: {peaks}")
    # To keep every screenshot would take 36 MiB for each hundred.
    assert all(late - middle < 25 for _, middle, late in peaks.values())
