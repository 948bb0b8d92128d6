"""What the TGI engine can do, and its `engine_args`."""

import re
from typing import Self
from urllib.parse import urlsplit

from pydantic import PositiveFloat, PositiveInt, field_validator, model_validator

from beamsplit.capabilities import OPT_IN_FIELDS, EngineSpec
from beamsplit.errors import quote
from beamsplit.settings import Section

NOT_IN_TGI = {"presence_penalty", "logit_bias", "min_tokens", "ignore_eos"}
NEED_TOKEN_IDS = {
    "thinking_token_budget",
    "add_special_tokens",
    "truncate_prompt_tokens",
    "input_ids",
}


class TgiArgs(Section):
    max_model_len: PositiveInt | None = None
    max_num_seqs: PositiveInt | None = None
    endpoint: str = "http://127.0.0.1:8080"
    api_key_env: str | None = None
    timeout_s: PositiveFloat = 300
    """The longest that TGI may stay silent during a reply."""
    startup_timeout_s: PositiveFloat = 600
    launch: bool = False
    image: str = "ghcr.io/huggingface/text-generation-inference:2.0.4"
    model_cache: str = "~/data"

    @field_validator("endpoint")
    @classmethod
    def _plain_url(cls, endpoint: str) -> str:
        url = urlsplit(endpoint)
        if not re.fullmatch(r"https?://[^\s@?#]+", endpoint) or not url.hostname or url.port == 0:
            raise ValueError("it must be a URL with no user or query, such as http://tgi:8080")
        return endpoint.rstrip("/")

    @model_validator(mode="after")
    def _launched_here(self) -> Self:
        here = r"http://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?"
        if self.launch and not re.fullmatch(here, self.endpoint):
            raise ValueError(
                f"launch starts TGI on this machine, but endpoint is {quote(self.endpoint)}; "
                "use one such as http://127.0.0.1:8080"
            )
        return self


SPEC = EngineSpec(
    "beamsplit.engines.tgi.engine:TgiEngine",
    arguments=TgiArgs,
    unsupported=OPT_IN_FIELDS | NOT_IN_TGI | NEED_TOKEN_IDS,
    takes_token_ids=False,
    takes_grammars=False,
    takes_custom_models=False,
    loads_weights=False,
    resumes=False,
    server="beamsplit.engines.tgi.container:run_tgi",
)
