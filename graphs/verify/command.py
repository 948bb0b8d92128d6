"""The command's flags, and its walk over the server's models."""

import argparse
import asyncio
import math
import sys
from collections.abc import AsyncIterator

from graphs.clients.remote import add_server_flags
from graphs.verify import retrieval
from graphs.verify.checks import Skipped, ask, choose_checks
from graphs.verify.client import Busy, Client
from graphs.verify.replies import Card, CheckFailed
from graphs.verify.report import Report, Result, Table, make_inert

RETRY_S = 1


def add_verify_flags(parser: argparse.ArgumentParser) -> None:
    add_server_flags(parser, "url")
    parser.add_argument(
        "--model",
        action="append",
        metavar="NAME",
        help="check only this model; may be repeated",
    )
    parser.add_argument(
        "--timeout",
        type=_parse_seconds,
        default=600,
        metavar="SECONDS",
        help="how long to wait for a model to start, and for each reply; default: 600",
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def verify(flags: argparse.Namespace) -> None:
    """Send each model of a running server every kind of request, and check the replies."""
    report = Report(flags.url)
    try:
        asyncio.run(_check_server(flags, report))
    except CheckFailed as failure:
        report.error = str(failure)
    except KeyboardInterrupt:
        report.error = "stopped before the checks were done"
    if flags.json:
        print(report.as_json())
    elif not report.error:
        print(f"\n{report.summarise()}")
    if not report.ok:
        sys.exit(f"beamsplit: {make_inert(report.error)}" if report.error else 1)


async def _check_server(flags: argparse.Namespace, report: Report) -> None:
    client = Client(flags.url, flags.key, flags.timeout)
    async with client.sdk:
        cards = _choose_models(await client.fetch_cards(), flags.model)
        report.serve_mode = (await client.fetch_status()).serve_mode
        table = Table([card.id for card in cards])
        if not flags.json:
            print(table.heading, flush=True)
        for card in cards:
            async for result in _check_model(client, card):
                report.results.append(result)
                if not flags.json:
                    print(table.write_row(result), flush=True)


def _choose_models(cards: dict[str, Card], names: list[str] | None) -> list[Card]:
    if not cards:
        raise CheckFailed("the server lists no models")
    for name in names or ():
        if name not in cards:
            raise CheckFailed(f"the server has no model {name!r}; it lists {', '.join(cards)}")
    return [cards[name] for name in dict.fromkeys(names or cards)]


async def _check_model(client: Client, card: Card) -> AsyncIterator[Result]:
    try:
        await _wake(client, card)
        # The card is complete only once the model's files have been read.
        card = (await client.fetch_cards()).get(card.id, card)
    except CheckFailed as failure:
        yield Result(card.id, "start", "failed", str(failure))
        return
    for name, check in (retrieval.choose_checks(card) or choose_checks(card)).items():
        try:
            if isinstance(reply := await check(client, card), str):
                yield Result(card.id, name, "passed", answer=reply)
            else:
                yield Result.passed(card.id, name, reply)
        except Skipped as reason:
            yield Result(card.id, name, "skipped", str(reason))
        except CheckFailed as failure:
            yield Result(card.id, name, "failed", str(failure))


async def _wake(client: Client, card: Card) -> None:
    """Asks until a reply comes, so that no check's timing includes the model's start."""
    told = refusal = ""
    try:
        async with asyncio.timeout(client.timeout_s):
            while True:
                state = (await client.fetch_status()).models.get(card.id)
                if state and state.state == "failed":
                    raise CheckFailed(f"the model has {state}")
                if state and state.state != "ready" and str(state) != told:
                    told = str(state)
                    print(make_inert(f"Waiting for {card.id}, which is {told}"), file=sys.stderr)
                try:
                    await _greet(client, card)
                    return
                except Busy as error:
                    refusal = str(error)
                await asyncio.sleep(RETRY_S)
    except TimeoutError:
        state = (await client.fetch_status()).models.get(card.id)
        facts = [f"no answer in {client.timeout_s:g} s", state and f"the model is {state}", refusal]
        raise CheckFailed("; ".join(fact for fact in facts if fact)) from None


async def _greet(client: Client, card: Card) -> None:
    # A card has no task until the model's files have been read.
    card = card if card.task else (await client.fetch_cards()).get(card.id, card)
    if card.task == "embed":
        await retrieval.fetch_vectors(client, card, ["Hello"])
    elif card.task == "rerank":
        await retrieval.fetch_scores(client, card, ["Hello"])
    else:
        await ask(client, card, "Hello", max_tokens=1, stream=False)


def _parse_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number of seconds above 0; got {text!r}")
    return seconds
