"""lm-evaluation-harness scores a task through `/v1/completions` as it does with transformers."""

import json
import sys

import pytest
import yaml

from tests.slow.clients.programs import output_of

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a small boat"], 0),
    ("Water freezes into", ["steam", "ice", "sand"], 1),
    ("A week has seven", ["legs", "oceans", "days"], 2),
    ("Bees make", ["honey", "thunder", "concrete"], 0),
    ("The opposite of hot is", ["loud", "cold", "très élégant 🌊"], 1),
    ("Twelve times twelve is", ["124", "142", "144"], 2),
    # Here the model's next token is the one that ends a reply.
    (
        "<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\nThe answer is",
        ["no.", "yes."],
        1,
    ),
]


@pytest.fixture
def evaluate(tmp_path, harness):
    rows = [dict(zip(("text", "choices", "answer"), row, strict=True)) for row in QUESTIONS]
    (data := tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "trivia",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        **{"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "answer"},
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "trivia.yaml").write_text(yaml.safe_dump(task))

    def evaluate(model, arguments, **variables):
        """The accuracy, and each choice's log-likelihood and whether it is the greedy one."""
        command = [sys.executable, "-m", "lm_eval", "--model", model, "--model_args", arguments]
        command += ["--include_path", tmp_path, "--tasks", "trivia", "--device", "cpu"]
        command += ["--batch_size", "8", "--log_samples", "--output_path", tmp_path / model]
        output_of(command, harness | OFFLINE | variables)
        (results,) = (tmp_path / model).rglob("results_*.json")
        (samples,) = (tmp_path / model).rglob("samples_*.jsonl")
        lines = samples.read_text().splitlines()
        scores = [pair for line in lines for pair in json.loads(line)["filtered_resps"]]
        accuracy = json.loads(results.read_text())["results"]["trivia"]["acc,none"]
        return accuracy, [float(score) for score, _ in scores], [greedy for _, greedy in scores]

    return evaluate


def test_a_multiple_choice_task_scores_as_it_does_on_transformers(endpoint, evaluate):
    source = endpoint.send("/v1/models/text").json["root"]
    arguments = f"model=text,tokenizer={source},base_url={endpoint.url}/v1/completions"
    accuracy, scores, greedy = evaluate("local-completions", arguments, OPENAI_API_KEY=endpoint.key)
    own_accuracy, own_scores, own_greedy = evaluate("hf", f"pretrained={source},dtype=float32")
    gap = max(abs(ours - own) for ours, own in zip(scores, own_scores, strict=True))
    print(f"accuracy {accuracy:.3f} and {own_accuracy:.3f}; {len(scores)} scores within {gap:.1e}")
    assert (accuracy, greedy) == (own_accuracy, own_greedy)
    assert len(scores) == 20
    assert gap < 1e-3
    assert accuracy > 0.5
