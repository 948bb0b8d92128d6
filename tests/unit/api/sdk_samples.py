"""Makes examples of an SDK's request types, so that a type that a release adds is tried too."""

import base64
import collections.abc
import types
from typing import Any, Literal, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

from tests.pictures import data_url, disc, encoded
from tests.support.pdfs import pdf

IMAGE = data_url(encoded(disc("red")))
CIPHERTEXT = "gAAAAABoSECRET"
TEXTS = {
    **dict.fromkeys(("image_url", "url", "audio_url"), IMAGE),
    **dict.fromkeys(("encrypted_content", "encrypted_stdout", "signature"), CIPHERTEXT),
    "file_data": "data:text/plain;base64,SGk=",
    "data": base64.b64encode(pdf("A page of text. " * 5)).decode(),
    "arguments": "{}",
}
# These have nothing to do with how an item is read, and have many forms.
SKIPPED = (
    "cache_control",
    "citations",
    "annotations",
    "logprobs",
    "file_url",
    "format",
    "properties",
)


def samples(hint, name=""):
    """Enough values that every member of every union, however deep, is in one of them."""
    origin, arguments = get_origin(hint), get_args(hint)
    if is_typeddict(hint):
        fields = {key: samples(each, key) for key, each in get_type_hints(hint).items()}
        fields = {key: values for key, values in fields.items() if values and key not in SKIPPED}
        count = max(map(len, fields.values()), default=1)
        return [{k: v[at % len(v)] for k, v in fields.items()} for at in range(count)]
    if origin in (Union, types.UnionType):
        return [value for each in arguments for value in samples(each, name)]
    if origin is Literal:
        return list(arguments)
    if origin in (dict, collections.abc.Mapping) or hint in (object, Any):
        return [{"type": "object"}]
    if arguments:
        return [[value] for value in samples(arguments[0], name)]
    return {str: [TEXTS.get(name, f"some_{name}")], int: [1], float: [1], bool: [True]}.get(
        hint, []
    )
