"""A checkpoint's own tokenizer, as Kimi's is: Python round tiktoken, with code before its template.

Tests copy this file into a checkpoint's folder.
"""

import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers import PreTrainedTokenizer

# Kimi's pattern, which keeps Han characters apart with a class that Python's `re` lacks.
UPPER, LOWER = (
    rf"[{each}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for each in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
LEAD, SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{LEAD}{UPPER}*{LOWER}+{SUFFIX}",
        f"{LEAD}{UPPER}+{LOWER}*{SUFFIX}",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
RESERVED = 32


class WrappedTiktoken(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}  # noqa: RUF012

    def __init__(self, vocab_file, added_tokens_decoder, **options):
        ranks = load_tiktoken_bpe(vocab_file)
        named = {number: token.content for number, token in added_tokens_decoder.items()}
        numbers = range(len(ranks), len(ranks) + RESERVED)
        controls = {named.get(n, f"<|reserved_token_{n}|>"): n for n in numbers}
        self.model = tiktoken.Encoding(
            "own", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=controls
        )
        self._vocab = {token.decode("latin-1"): rank for token, rank in ranks.items()} | controls
        self._names = {rank: name for name, rank in self._vocab.items()}
        super().__init__(added_tokens_decoder=added_tokens_decoder, **options)

    @property
    def vocab_size(self):
        return self.model.n_vocab

    def get_vocab(self):
        return dict(self._vocab)

    def _tokenize(self, text, **_):
        return [self._names[rank] for rank in self.model.encode(text, allowed_special="all")]

    def _convert_token_to_id(self, token):
        return self._vocab[token]

    def _convert_id_to_token(self, index):
        return self._names[index]

    def apply_chat_template(self, conversation, tools=None, **options):
        return super().apply_chat_template(conversation, tools=_sort_keys(tools), **options)


def _sort_keys(value):
    if isinstance(value, dict):
        return {key: _sort_keys(value[key]) for key in sorted(value)}
    return list(map(_sort_keys, value)) if isinstance(value, list) else value
