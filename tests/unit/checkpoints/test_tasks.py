"""A checkpoint that cannot be served is refused as it is read, with the reason."""

import pytest
import transformers

from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import ConfigError
from beamsplit.settings import ModelSettings
from graphs.cli import main
from tests.support.tiny_retrieval import write_json


def read(folder, architecture, **settings):
    """With the config that transformers saves for that class."""
    config = getattr(transformers, architecture).config_class(architectures=[architecture])
    config.save_pretrained(folder)
    return Checkpoint(ModelSettings(name="m", source=str(folder), **settings))


@pytest.mark.parametrize(
    ("architecture", "task", "says"),
    [
        ("WhisperForConditionalGeneration", None, "reads sound"),
        ("WhisperModel", "embed", "reads sound"),
        ("Wav2Vec2ForCTC", None, "reads sound"),
        ("ViTForImageClassification", None, "reads images"),
        ("Dinov2Model", "embed", "reads images"),
        ("T5ForConditionalGeneration", None, "encoder-decoder"),
        ("BartForConditionalGeneration", "generate", "encoder-decoder"),
        ("BertForMaskedLM", "generate", "cannot generate"),
        ("XLMWithLMHeadModel", None, "no head that writes"),
        ("BertForTokenClassification", None, "no head that writes"),
        ("Qwen3ForSequenceClassification", "generate", "no head that writes"),
        ("Siglip2Model", None, "no head that writes"),
        ("Qwen3Model", None, "set the model's `task` to embed"),
    ],
)
def test_a_checkpoint_that_cannot_do_its_task_is_refused(tmp_path, architecture, task, says):
    with pytest.raises(ConfigError, match=f"{architecture}. cannot be served.*{says}"):
        read(tmp_path, architecture, task=task)


@pytest.mark.parametrize(
    ("architecture", "settings", "task"),
    [
        ("T5EncoderModel", {}, "embed"),
        ("DebertaV2Model", {}, "embed"),
        ("ElectraForPreTraining", {}, "embed"),
        ("Qwen3Model", {"task": "embed"}, "embed"),
        ("GPT2Model", {"task": "generate"}, "generate"),
        ("FuyuForCausalLM", {}, "generate"),
        ("VoxtralForConditionalGeneration", {}, "generate"),
        ("T5ForConditionalGeneration", {"engine": "tgi"}, "generate"),
    ],
)
def test_its_neighbours_are_served(tmp_path, architecture, settings, task):
    assert read(tmp_path, architecture, **settings).task == task


def test_a_config_of_another_library_is_refused(tmp_path):
    write_json(tmp_path / "config.json", {"architecture": "resnet18"})
    with pytest.raises(ConfigError, match="no model_type"):
        Checkpoint(ModelSettings(name="m", source=str(tmp_path)))


def test_check_fails_on_one(tmp_path):
    transformers.WhisperConfig().save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="reads sound"):
        main(["check", "--model", str(tmp_path)])
