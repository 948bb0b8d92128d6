"""Measures Beamsplit beside its peers, on the official vLLM and a simulated GPU."""

import argparse
import asyncio
import random
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from pathlib import Path

from benchmarks.gpu import flames, flex
from benchmarks.gpu.catalogue import WORKLOADS
from benchmarks.gpu.contenders import BEAMSPLIT, GPU, NAMES, RAY, Contender, alone, running
from benchmarks.gpu.report import CPU, Samples, format_number, format_table
from benchmarks.gpu.trial import Trial, Workload
from benchmarks.load import timed
from benchmarks.results import describe_machine, merged_into
from benchmarks.servers import Server
from tests.servers import ROOT


class Benchmark:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        self.workloads = [w for name, w in WORKLOADS.items() if name in flags.workloads]
        self.samples: Samples = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
        self.failures: list[str] = []

    def run_on_simulated_gpus(self) -> None:
        for workloads, names in self._plan_starts():
            models = list(dict.fromkeys(workload.model for workload in workloads))
            in_turn = any(workload.name == "start-up" for workload in workloads)
            logs, replicas = self.flags.out / "logs", workloads[0].replicas
            with (
                self._recording_failure(f"the start of {', '.join(names)}"),
                running(names, models, replicas, logs, in_turn=in_turn) as up,
            ):
                for contender in up if "text" in models else ():
                    timed(flex.warm(Trial(contender, random.Random("warm"), 0)))
                self.run(workloads, up)

    def run(self, workloads: Sequence[Workload], up: Sequence[Contender]) -> None:
        for workload in workloads:
            able = [contender for contender in up if workload.takes(contender.name)]
            for repeat in range(self.flags.repeats if workload.repeats else 1):
                # A different contender goes first each time.
                order = able[repeat % len(able) :] + able[: repeat % len(able)]
                for group in [order] if workload.is_gpu_bound else [[one] for one in order]:
                    with nullcontext() if workload.is_gpu_bound else alone(group[0], up):
                        timed(self._measure_together(workload, group, repeat))
                        time.sleep(workload.settle_s)
            self._save()

    def _plan_starts(self) -> Iterator[tuple[list[Workload], list[str]]]:
        """Workloads that can share servers, and those servers. One Ray cluster runs at a time."""
        groups = defaultdict(list)
        for workload in self.workloads:
            groups[workload.model == "text", workload.replicas].append(workload)
        later = [name for name in self.flags.servers if name == RAY or "@" in name]
        together = [name for name in self.flags.servers if name not in later]
        for names in (together, *([name] for name in later)):
            for workloads in groups.values():
                if taken := [w for w in workloads if any(map(w.takes, names))]:
                    yield taken, [name for name in names if any(w.takes(name) for w in taken)]

    async def _measure_together(self, workload: Workload, group: list[Contender], n: int) -> None:
        await asyncio.gather(*(self._measure(workload, contender, n) for contender in group))

    async def _measure(self, workload: Workload, contender: Contender, repeat: int) -> None:
        chance = random.Random(f"{self.flags.seed} {workload.name} {repeat}")
        trial, label = (
            Trial(contender, chance, self.flags.seconds),
            f"{workload.name}, {contender.name}",
        )
        profiles = self.flags.out / "profiles" if self.flags.profile and contender.is_ours else None
        figures = {}
        with self._recording_failure(label), flames.sampled(workload.name, contender, profiles):
            figures = await workload.run(trial)
        for kind, values in (("", figures), (CPU, trial.cpu)):
            for figure, value in values.items():
                self.samples[workload.name][kind + figure][contender.name].append(
                    float(f"{value:.4g}")
                )
            if values:
                listed = "; ".join(f"{name} {format_number(v)}" for name, v in values.items())
                print(f"{time.strftime('%X')} {label}: {kind}{listed}", flush=True)

    @contextmanager
    def _recording_failure(self, label: str) -> Iterator[None]:
        """Lets the rest of a long run go on."""
        try:
            yield
        except Exception:
            print(f"{label} failed:\n{traceback.format_exc()[-4000:]}", flush=True)
            self.failures.append(label)

    def _save(self) -> None:
        result = {
            "machine": describe_machine(),
            "flags": {name: getattr(self.flags, name) for name in ("seed", "seconds", "repeats")},
            "samples": self.samples,
        }
        if not self.flags.url:
            versions = {name: version(name) for name in ("ray", "vllm", "transformers")}
            result |= {"versions": versions, "simulated": GPU}
        merged_into(self.flags.out / "performance.json", "gpu", result)


def main() -> None:
    flags = _parse_flags()
    benchmark = Benchmark(flags)
    if flags.url:
        urls = {BEAMSPLIT: flags.url, benchmark.workloads[0].peer: flags.peer_url}
        up = [_reach(name, url, flags.model) for name, url in urls.items() if url]
        flags.servers = [contender.name for contender in up]
        benchmark.run(benchmark.workloads, up)
    else:
        benchmark.run_on_simulated_gpus()
    print(format_table(benchmark.samples, benchmark.workloads, flags.servers))
    print(f"The samples and the servers' logs are in {flags.out}")
    if benchmark.failures:
        sys.exit(f"These did not finish: {'; '.join(benchmark.failures)}")


def _reach(name: str, url: str, text_model: str) -> Contender:
    server = Server(url.rstrip("/").removesuffix("/v1"))
    return Contender(name, {w.model: [server] for w in WORKLOADS.values()}, text_model=text_model)


def _parse_flags() -> argparse.Namespace:
    epilog = f"workloads: {', '.join(WORKLOADS)}"
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=epilog)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help="default: all")
    add(
        "--servers",
        type=lambda names: names.split(","),
        default=list(NAMES),
        help=f"default: {','.join(NAMES)}; {BEAMSPLIT}@FOLDER is another checkout",
    )
    add("--repeats", type=int, default=3, help="of the workloads that repeat; default: 3")
    add("--seconds", type=float, default=90, help="how long agents work; default: 90")
    add("--seed", type=int, default=0, help="default: 0")
    add("--profile", action="store_true", help="sample Beamsplit's replicas with py-spy")
    add("--out", type=Path, default=ROOT / "build", help="default: build")
    add("--url", help="your own deployment; its key goes in BEAMSPLIT_BENCH_KEY")
    add("--peer-url", help="a vLLM server of the same model, to compare it with")
    add("--model", default="text", help="the text model's name there; default: text")
    flags = parser.parse_args()
    if unknown := [name for name in flags.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}; use any of: {', '.join(WORKLOADS)}")
    if unknown := [name for name in flags.servers if name.partition("@")[0] not in NAMES]:
        parser.error(f"there is no server {unknown[0]!r}; use any of: {', '.join(NAMES)}")
    if flags.repeats < 1 or flags.seconds <= 0:
        parser.error("--repeats and --seconds must be above 0")
    if flags.peer_url and not flags.url:
        parser.error("--peer-url needs --url")
    flags.workloads = flags.workloads or (["streams"] if flags.url else list(WORKLOADS))
    return flags


if __name__ == "__main__":
    main()
