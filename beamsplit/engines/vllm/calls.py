"""One request to vLLM, whose outputs are passed on as vLLM reads them from its engine."""

import asyncio
import uuid
from collections.abc import Callable
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from beamsplit.engines.vllm.internals import redirect_outputs

OnOutput = Callable[[RequestOutput], bool | None]
OnIds = Callable[[list[int]], bool | None]
"""Each returns true once it wants no more."""


class VllmCall:
    def __init__(self, on_output: OnOutput, on_ids: OnIds | None) -> None:
        """With `on_ids`, only the first, last and unusual steps go to `on_output`."""
        self._on_output, self._on_ids = on_output, on_ids
        self.takes_ids = on_ids is not None
        self.has_begun = False
        self._is_running = True
        self.failure: str | None = None
        """vLLM's finish reason, if it gave up on the request."""
        self._error: Exception | None = None
        # Cancelling the task that waits for this ends it too, so nothing is passed on afterwards.
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(
        self, llm: AsyncLLM, prompt: Any, params: SamplingParams, lora: LoRARequest | None
    ) -> None:
        request_id = uuid.uuid4().hex
        try:
            queue = await llm.add_request(request_id, prompt, params, lora_request=lora)
            redirect_outputs(llm, queue, self)
            await self._ended
        finally:
            self._end()
            if self._is_running and not llm.errored:
                await llm.abort(request_id)
        if self._error:
            raise self._error

    def put(self, output: RequestOutput | Exception) -> None:
        if self._ended.done():
            return
        try:
            if isinstance(output, Exception):
                raise output
            made = output.outputs[0]
            self.has_begun = self.has_begun or bool(made.token_ids)
            self._is_running = not output.finished
            if made.finish_reason not in (None, "stop", "length"):
                self.failure = made.finish_reason
            if self.failure or self._on_output(output) or output.finished:
                self._end()
        except Exception as error:
            self._end(error)

    def put_ids(self, token_ids: list[int]) -> None:
        try:
            if self._on_ids and not self._ended.done() and self._on_ids(token_ids):
                self._end()
        except Exception as error:
            self._end(error)

    def _end(self, error: Exception | None = None) -> None:
        """An error goes to `run`. In vLLM's loop it would end every request."""
        if not self._ended.done():
            self._error = error
            self._ended.set_result(None)
