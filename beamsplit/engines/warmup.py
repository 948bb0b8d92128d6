"""Sets up an engine's grammar machinery, for which its first tool call would wait a second."""

import asyncio
import logging

from beamsplit.capabilities import BUILT_IN_ENGINES
from beamsplit.engines.protocol import Engine, make_ask
from beamsplit.generation import Generation, Grammar, Sampling
from beamsplit.settings import ModelSettings

ONE_TOKEN = Generation("warm-up", (0,), Sampling(1), grammar=Grammar("start: /[a-z]+/"))
LONGEST_WAIT_S = 60


async def warm_grammars(engine: Engine, model: ModelSettings) -> None:
    """Asks for one token under a grammar. A model that cannot give it still serves plain text."""
    is_built_in = model.engine in BUILT_IN_ENGINES
    if not (is_built_in and model.spec.takes_grammars and hasattr(engine, "generate")):
        return
    try:
        async with asyncio.timeout(LONGEST_WAIT_S):
            await make_ask(engine)(ONE_TOKEN, lambda _: None)
    except Exception as error:
        logging.getLogger(__name__).warning("Model %r failed its warm-up: %r", model.name, error)
