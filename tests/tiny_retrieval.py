"""A tiny BERT with seeded random weights, as an embedding model or a cross-encoder; LoRA files."""

import json
import string

import torch
from safetensors.torch import save_file
from transformers import BertConfig, BertForSequenceClassification, BertModel, BertTokenizer

from beamsplit.engines.adapters import matrix_keys

WIDTH, POSITIONS = 32, 64
RANK, ALPHA = 4, 8
WORDS = ["the", "a", "cat", "dog", "sat", "on", "mat", "ran", "query", "passage"]
PIECES = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase), *"[]:."]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict.fromkeys(WORDS + PIECES)]
MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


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
    listed = [
        {"name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(modules.items())
    ]
    write_json(tiny_bert(folder) / "modules.json", listed)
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
        weights |= zip(matrix_keys(layer), (down, up), strict=True)
        changes[layer] = ALPHA / RANK * up @ down
    save_file(weights, folder / "adapter_model.safetensors")
    return changes


def on_transformers(name, source, **settings):
    model = {"name": name, "source": str(source), "engine": "transformers"}
    return {**model, "resources": {"cpus": 0}, "engine_args": {"threads": 1}, **settings}
