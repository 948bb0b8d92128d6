"""Everything that travels between deployments."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from beamsplit.settings import AdapterSettings


MediaKind = Literal["image", "video"]
PartKind = Literal[MediaKind, "document"]
Detail = Literal["auto", "low", "high"]
FinishReason = Literal["stop", "length", "repetition"]
Tier = Literal["default", "flex"]
Vectors = NDArray[np.float32]
Blocks = dict[int, int]
"""The keys of a prompt's blocks in order, each with the number of tokens up to its end."""


def _unpickle_with_defaults(self: Any, values: list[Any]) -> None:
    """Fills in the last fields, which a replica of the earlier code omits during an upgrade."""
    for position, each in enumerate(fields(self)):
        value = values[position] if position < len(values) else each.default
        object.__setattr__(self, each.name, value)


@dataclass(frozen=True, slots=True)
class Page:
    """A page of a file, or a picture in it: media to ingress, and back again to be drawn."""

    digest: str
    """Of the whole file."""
    number: int
    """From 1."""
    width: float
    height: float
    """In points, as a viewer shows the page."""
    text: str = ""
    is_scan: bool = False
    """What it shows is in pictures, and not in its text."""
    in_pixels: bool = False
    """It is stored as an image, and its size is that image's."""

    __setstate__ = _unpickle_with_defaults


@dataclass(frozen=True, slots=True)
class Document:
    """What a file holds: pages for a PDF or a TIFF, or else its text. Media to ingress."""

    pages: tuple[Page, ...] = ()
    text: str = ""
    pictures: tuple[Page, ...] = ()
    """An Office file's. `text` has one U+FFFC in the place of each."""

    __setstate__ = _unpickle_with_defaults

    @property
    def images(self) -> tuple[Page, ...]:
        """What a vision model is shown."""
        return self.pages or self.pictures

    @property
    def characters(self) -> int:
        return len(self.text) + sum(len(page.text) for page in self.pages)


@dataclass(frozen=True, slots=True)
class MediaPart:
    """An image, a clip or a document as the client named it: ingress to media."""

    kind: PartKind
    source: str | tuple[str, ...]
    """A URL, base64 or a path; a tuple of them is a video's frames."""
    param: str = "messages"
    """Where the request holds it, for errors."""
    detail: Detail = "auto"
    min_pixels: int | None = None
    max_pixels: int | None = None
    fps: float | None = None
    max_frames: int | None = None
    name: str | None = None
    """A document's file name or title."""
    page: Page | None = None
    """Set on an image that is a page or a picture of the file in `source`."""


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Media:
    """An image or a clip, ready for one model: media to ingress to model."""

    kind: MediaKind
    pixels: NDArray[np.uint8]
    """Upright sRGB: height, width, 3 for an image, with frames in front for a video."""
    digest: str
    """Of the content and the geometry, so that an engine may use it as a cache key."""
    tokens: int
    """How many tokens its one placeholder becomes."""
    expansion: tuple[int, ...] = ()
    """Those tokens, where they are more than the placeholder repeated."""
    fps: float | None = None
    cached: bool = False


@dataclass(frozen=True, slots=True)
class Repetition:
    """A reply ends once it has written the same run of tokens `count` times in a row."""

    shortest: int
    longest: int
    count: int


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to pick tokens, with every default settled."""

    max_tokens: int
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    """How many alternatives to report beside each token; None reports nothing."""
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    """Every token that ends the reply, the model's own included."""
    ignore_eos: bool = False
    best_of: int = 1
    min_p: float = 0.0
    allowed_token_ids: tuple[int, ...] = ()
    """Empty allows every token."""
    bad_words: tuple[tuple[int, ...], ...] = ()
    """Runs of tokens that the reply may not complete."""
    logprob_token_ids: tuple[int, ...] = ()
    """The alternatives to report, in place of the likeliest."""
    prompt_logprobs: int | None = None
    """As `logprobs`, for the prompt's own tokens."""
    include_stop: bool = False
    """Whether the text keeps the stop string or token that ended it."""
    scores_stop_token: bool = False
    """Whether the token that ends the reply has a logprob too."""
    repetition: Repetition | None = None
    cache_salt: str = ""
    """Only prompts with the same salt share the engine's prefix cache."""

    def seed_at(self, position: int) -> int | None:
        """Returns the seed for the reply's token at `position`, which is the same on every
        replica."""
        return None if self.seed is None else hash((self.seed, position)) % 2**63


@dataclass(frozen=True, slots=True)
class Grammar:
    """What the reply must match."""

    llguidance: str
    """A serialised llguidance grammar that is known to compile."""
    json_schema: str | None = None
    regex: str | None = None
    """The same constraint as one schema or one pattern, where there is one."""


@dataclass(frozen=True, slots=True)
class Preamble:
    """What a reply may hold before its answer. Stop strings do not apply there."""

    reasoning_open: str
    reasoning_close: str
    is_open: bool = False
    """Whether the prompt has already opened the reasoning."""
    answer_open: str = ""
    """The header of the answer, for a model that writes one."""


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a reply had got when its replica was lost."""

    token_ids: tuple[int, ...] = ()
    characters: int = 0


@dataclass(frozen=True, slots=True)
class Retry:
    """What an attempt must know of the earlier ones: ingress to router and model."""

    avoid: tuple[str, ...] = ()
    """The replicas that the request has left, oldest first."""
    suspect: str = ""
    """A hash of the request, if it may have crashed a replica and so must go on trial."""
    trial_s: float = 0
    """How long all the suspects at a replica may take together, after their first tokens."""
    trial_tokens: int = 0
    """How many tokens pass the trial sooner."""


@dataclass(frozen=True, slots=True)
class Generation:
    """One reply to make, checked and known to fit the context: ingress to model."""

    request_id: str
    token_ids: tuple[int, ...]
    """With one unexpanded placeholder for each of `media`."""
    sampling: Sampling
    prompt: str = ""
    """The prompt as text, only for engines that take no token ids."""
    media: tuple[Media, ...] = ()
    grammar: Grammar | None = None
    visible_token_ids: frozenset[int] = frozenset()
    """Special tokens that stay in the reply's text, such as tool-call markers."""
    continues_prompt: bool = False
    """The reply is more of the prompt's text, so a leading space counts."""
    progress: Progress = field(default_factory=Progress)
    preamble: Preamble | None = None
    placeholder_ids: Mapping[MediaKind, int | None] = field(default_factory=dict)
    """The token that stands for each kind of `media`."""
    blocks: Blocks | None = None
    """Set by the router, when it has several replicas to choose from."""
    adapter: "AdapterSettings | None" = None
    """The LoRA adapter to apply. A replica that does not have it yet loads it."""
    tier: Tier = "default"
    team: str = ""
    priority: float = 1
    """The team's weight, when conversations take turns."""
    retry: Retry | None = None
    has_siblings: bool = False
    """Whether the request has other choices. They share a prompt, so they go to one replica."""
    held_s: float = 0
    """How long other replicas have held it."""

    __setstate__ = _unpickle_with_defaults

    @property
    def prompt_tokens(self) -> int:
        """The prompt's length, with each placeholder counted as the tokens that it becomes."""
        return len(self.token_ids) + sum(item.tokens - 1 for item in self.media)

    @property
    def context_ids(self) -> list[int]:
        return [*self.token_ids, *self.progress.token_ids]

    @property
    def max_tokens_left(self) -> int:
        return self.sampling.max_tokens - len(self.progress.token_ids)

    @property
    def scores_prompt(self) -> bool:
        """A reply that is resumed has already delivered its prompt's logprobs."""
        return self.sampling.prompt_logprobs is not None and not self.progress.token_ids

    @property
    def min_tokens_left(self) -> int:
        return max(0, self.sampling.min_tokens - len(self.progress.token_ids))


@dataclass(frozen=True, slots=True)
class PoolingInput:
    """A text or an image to embed, or a pair to score, known to fit: ingress to model."""

    token_ids: tuple[int, ...] = ()
    token_types: tuple[int, ...] = ()
    """Which text of a pair each token belongs to, for a model that is told."""
    pooled_from: int = 0
    """The tokens before this one are a prompt that the pooling leaves out."""
    image: Media | None = None

    @property
    def tokens(self) -> int:
        return self.image.tokens if self.image else len(self.token_ids)


@dataclass(frozen=True, slots=True)
class Logprob:
    token_id: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...] = ()
    rank: int | None = None
    """Given for a prompt's tokens. The likeliest token has rank 1."""


# It is never changed. It is not frozen only because a frozen one takes four times as long to make.
@dataclass(slots=True)
class Delta:
    """The next piece of a reply: model to ingress. Only the last has a `finish_reason`."""

    text: str = ""
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    """On a reply's first delta, how much of the prompt the engine's prefix cache held."""
    stop_string: str | None = None
    """On a reply's last delta, the stop string that ended it."""
    prompt_logprobs: tuple[Logprob, ...] = ()
    """On a reply's first delta, if asked for: one for each token of the prompt but the first."""
    is_held: bool | None = None
    """Set on a notice, which has nothing else: the replica holds the reply, or has let it go on."""


Sink = Callable[[Delta], None]
"""Takes a reply's next delta. It never waits, and if it raises, the reply ends with that error."""
Ask = Callable[[Generation, Sink], Awaitable[None]]
"""Makes a reply, and gives each delta to the sink. Cancelling it aborts the reply."""


class ProgressRecorder:
    """A sink that passes deltas on, and remembers enough to continue the reply."""

    def __init__(self, generation: Generation, sink: Sink) -> None:
        self._generation, self._sink = generation, sink
        self._token_ids = list(generation.progress.token_ids)
        self._characters = generation.progress.characters
        self.is_finished = False

    def __call__(self, delta: Delta) -> None:
        self._token_ids += delta.token_ids
        self._characters += len(delta.text)
        self.is_finished = delta.finish_reason is not None
        self._sink(delta)

    @property
    def progress(self) -> Progress:
        return Progress(tuple(self._token_ids), self._characters)

    @property
    def remainder(self) -> Generation:
        """The generation that makes the rest of the reply."""
        return replace(self._generation, progress=self.progress)


def merge_deltas(deltas: Sequence[Delta]) -> Delta:
    if len(deltas) == 1:
        return deltas[0]
    return Delta(
        "".join([delta.text for delta in deltas]),
        tuple([token_id for delta in deltas for token_id in delta.token_ids]),
        tuple([logprob for delta in deltas for logprob in delta.logprobs]),
        deltas[-1].finish_reason,
        deltas[0].cached_tokens,
        deltas[-1].stop_string,
        deltas[0].prompt_logprobs,
    )
