"""Real chat templates, read from the trl wheel that the Makefile installs."""

import json
import re
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

MARKER = re.compile(r"<[|｜][^<>\s{}'\"]{1,40}>|\[/?[A-Z_]{3,30}\]|</?(?:think|tool_\w+)>")  # noqa: RUF001


@cache
def real_templates():
    """Each template's source by its name, without those that trl rewrote for training."""
    folder = Path(distribution("trl").locate_file("trl/chat_templates"))
    paths = sorted(folder.glob("*.jinja"))
    return {path.stem: path.read_text("utf-8") for path in paths if "training" not in path.stem}


def save_byte_model(folder, template):
    """A weightless checkpoint whose tokens are bytes and the template's markers."""
    vocabulary = {c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    markers = dict.fromkeys(["<s>", "</s>", *MARKER.findall(template)])
    backend.add_special_tokens([AddedToken(marker, normalized=False) for marker in markers])
    PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    config = {"model_type": "llama", "max_position_embeddings": 65536}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
