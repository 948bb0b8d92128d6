"""A tiny BERT with seeded random weights, saved as an embedding model or as a cross-encoder."""

import json
import string

import torch
from transformers import BertConfig, BertForSequenceClassification, BertModel, BertTokenizer

WIDTH, POSITIONS = 32, 64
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


def on_transformers(name, source, **settings):
    model = {"name": name, "source": str(source), "engine": "transformers"}
    return {**model, "resources": {"cpus": 0}, "engine_args": {"threads": 1}, **settings}
