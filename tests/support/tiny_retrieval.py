"""A tiny BERT and Qwen3 with seeded random weights, to embed or to rerank; LoRA files."""

import json
import string

import torch
from safetensors.torch import save_file
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    BertModel,
    BertTokenizer,
    Qwen3Config,
)

from beamsplit.engines.adapters import name_matrix_keys
from tests.tiny import language_config, tokenizer_with

WIDTH, POSITIONS = 32, 64
RANK, ALPHA = 4, 8
WORDS = ["the", "a", "cat", "dog", "sat", "on", "mat", "ran", "query", "passage"]
PIECES = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase), *"[]:."]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict.fromkeys(WORDS + PIECES)]
MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
# It reads its messages as Qwen3-Reranker's template does.
PAIR_TEMPLATE = """\
{%- macro text(role) -%}
{{ messages | selectattr("role", "eq", role) | map(attribute="content") | first }}
{%- endmacro -%}
<|im_start|>user
<Instruct>: {{ text("system") or "Find the answer" }}{{ mood }}
<Query>: {{ text("query") }}
<Document>: {{ text("document") }}<|im_end|>
<|im_start|>assistant
Verdict:"""


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def update_json(path, **keys):
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | keys)


def write_modules(folder, modules):
    listed = [
        {"name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(modules.items())
    ]
    write_json(folder / "modules.json", listed)


def tiny_decoder(folder, model_class, template=PAIR_TEMPLATE, **options):
    tokenizer = tokenizer_with()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    sizes = {"head_dim": 64, "max_position_embeddings": 2 * POSITIONS, "tie_word_embeddings": True}
    torch.manual_seed(0)
    model_class(Qwen3Config(**language_config(tokenizer, **sizes | options))).save_pretrained(
        folder
    )
    return folder


def tiny_bert(folder, model_class=BertModel, **options):
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    BertTokenizer(vocabulary, model_max_length=POSITIONS).save_pretrained(folder)
    config = BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=POSITIONS,
        initializer_range=0.2,
        **options,
    )
    torch.manual_seed(0)
    model_class(config).save_pretrained(folder)
    return folder


def tiny_embedder(folder, modules=MODULES, pooling=None, max_seq_length=32, **model_settings):
    write_modules(tiny_bert(folder), modules)
    options = {"word_embedding_dimension": WIDTH, **(pooling or {"pooling_mode_mean_tokens": True})}
    write_json(folder / "1_Pooling" / "config.json", options)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": max_seq_length})
    write_json(folder / "config_sentence_transformers.json", model_settings)
    return folder


def tiny_reranker(folder, **options):
    return tiny_bert(folder, BertForSequenceClassification, **{"num_labels": 1} | options)


def write_adapter(folder, shapes, **config):
    """Returns what the adapter adds to each layer's weight."""
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, **config}
    write_json(folder / "adapter_config.json", settings)
    weights, changes = {}, {}
    for layer, (outputs, inputs) in shapes.items():
        down, up = 0.2 * torch.randn(RANK, inputs), 0.2 * torch.randn(outputs, RANK)
        weights |= zip(name_matrix_keys(layer), (down, up), strict=True)
        changes[layer] = ALPHA / RANK * up @ down
    save_file(weights, folder / "adapter_model.safetensors")
    return changes


def on_transformers(name, source, **settings):
    model = {"name": name, "source": str(source), "engine": "transformers"}
    return {**model, "resources": {"cpus": 0}, "engine_args": {"threads": 1}, **settings}
