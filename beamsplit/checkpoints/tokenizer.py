"""Gives a checkpoint's tokenizer a Rust backend, which grammars and resumed replies need."""

import base64
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

TEKKEN = "tekken.json"
# A converted tokenizer must encode this as the original does.
SAMPLE = (
    "It's 12345.67 km—don't GO!\n\n\tdef f(x):  return {'a': [1]}\r\n"
    "你好，世界。こんにちは Привет مرحبا naïve camelCase 👩‍🔬  "  # noqa: RUF001
)


def needs_tekken(folder: Path) -> bool:
    """Whether the folder has Mistral's own tokenizer, and none for transformers."""
    return (folder / TEKKEN).exists() and not (folder / "tokenizer.json").exists()


def load_tekken(folder: Path) -> Any:
    """Converts Mistral's tokenizer. If the folder has no template, mistral_common writes one."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    return convert_tekken_tokenizer(str(folder / TEKKEN))


def convert_to_rust(original: Any, folder: Path) -> Any | None:
    """Converts a tokenizer that is written in Python. None if no conversion agrees with it."""
    from transformers import TokenizersBackend

    # Such a class is usually a thin wrapper round a tiktoken `Encoding`.
    encodings = [each for each in vars(original).values() if hasattr(each, "_mergeable_ranks")]
    try:
        if encodings:
            converted = TokenizersBackend(
                tokenizer_object=_convert_tiktoken(encodings[0], original),
                chat_template=original.chat_template,
                model_max_length=original.model_max_length,
                **original.special_tokens_map,
            )
        else:
            converted = TokenizersBackend.from_pretrained(folder)
    except Exception:  # Each format's reader fails in its own way.
        return None
    text = SAMPLE + "".join(f"{token} a" for token in original.all_special_tokens)
    return converted if converted.encode(text) == original.encode(text) else None


def _convert_tiktoken(encoding: Any, original: Any) -> Any:
    from tokenizers import AddedToken
    from transformers.convert_slow_tokenizer import TikTokenConverter

    # The converter reads only a file. tiktoken has no public names for an encoding's parts.
    with NamedTemporaryFile() as file:
        ranks = encoding._mergeable_ranks.items()
        file.writelines(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks)
        file.flush()
        backend = TikTokenConverter(file.name, encoding._pat_str).converted()
    stated = original.added_tokens_decoder
    controls = sorted(encoding._special_tokens.items(), key=lambda item: item[1])
    backend.add_tokens(
        [
            AddedToken(
                text, special=number not in stated or stated[number].special, normalized=False
            )
            for text, number in controls
        ]
    )
    return backend
