"""Runs the real LiteLLM and lm-eval against a scripted V4 model."""

import json
from pathlib import Path

import pytest

from tests.agents.agents import call
from tests.agents.server import REASONING, Reply
from tests.support.scripted import MODEL

pytestmark = pytest.mark.agents

ANSWER = "It prints 1."
# The scripted model knows only the first two answers, so the right score is one half.
SUMS = [("1 + 1", "2"), ("2 + 3", "5"), ("20 + 30", "50"), ("7 + 8", "15")]


@pytest.fixture(autouse=True)
def reach_server_directly(workspace):
    workspace.environment |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


@pytest.mark.parametrize("provider", ["hosted_vllm", "openai", "anthropic"])
def test_litellm(workspace, server, finish, provider):
    """LiteLLM converts each of its three APIs to one that it expects the provider to have."""

    def read_and_answer(exchange):
        needs_file = exchange.body.get("tools") and "<tool_result>print(1)</tool_result>" not in exchange.prompt
        return call("read", path="a.py") if needs_file else Reply(ANSWER)

    server.model = read_and_answer
    base_url = server.url if provider == "anthropic" else f"{server.url}/v1"
    program = Path(__file__).with_name("litellm_client.py")

    results = json.loads(workspace.run([workspace.python, "-P", program, base_url, f"{provider}/{MODEL}"]))

    assert results["chat"] == [REASONING, ANSWER]
    assert list(results["round_trips"].values()) == [["read", {"path": "a.py"}, ANSWER]] * 6
    assert results["errors"] == {
        "long prompt": "ContextWindowExceededError",
        "long prompt, streamed": "ContextWindowExceededError",
        # Messages lowers the limit to what fits.
        "high token limit": None if provider == "anthropic" else "ContextWindowExceededError",
        "bad temperature": "BadRequestError",
    }
    finish(f"litellm-{provider}")


def answer_sum(exchange):
    known_answers = [answer for question, answer in SUMS[:2] if question in exchange.prompt]
    answer = known_answers[0] if known_answers else "0"
    return Reply(f"{answer}\nThe stop string cuts this off.")


def run_lm_eval(workspace, *arguments, **task):
    """Runs a task on `SUMS`, and returns its scores and its samples."""
    data_path = workspace.project / "sums.jsonl"
    data_path.write_text("".join(json.dumps({"sum": question, "answer": answer}) + "\n" for question, answer in SUMS))
    task |= {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data_path)}},
        "test_split": "test",
        "doc_to_text": "{{sum}} =",
        "doc_to_target": "{{answer}}",
    }
    (workspace.project / "sums.yaml").write_text(json.dumps(task))

    options = ["--include_path=.", "--tasks=sums", "--output_path=results", "--log_samples"]
    workspace.run([workspace.python, "-m", "lm_eval", *options, *arguments])

    [results_path] = workspace.project.glob("results/*/results_*.json")
    [samples_path] = workspace.project.glob("results/*/samples_*.jsonl")
    samples = [json.loads(line) for line in samples_path.read_text().splitlines()]
    return json.loads(results_path.read_text())["results"]["sums"], samples


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_lm_eval_generates(workspace, server, finish, route):
    server.model = answer_sum
    model_type = "local-" + route.replace("/", "-")
    arguments = [f"--model={model_type}", f"--model_args=model={MODEL},base_url={server.url}/v1/{route}"]
    if route == "chat/completions":
        arguments.append("--apply_chat_template")

    scores, samples = run_lm_eval(
        workspace,
        *arguments,
        output_type="generate_until",
        generation_kwargs={"until": ["\n"]},
        metric_list=[{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    )

    assert [sample["filtered_resps"] for sample in samples] == [["2"], ["5"], ["0"], ["0"]]
    assert scores["exact_match,none"] == 0.5
    finish(f"lm-eval-{model_type}")


def test_lm_eval_scores_with_the_remote_tokenizer(workspace, server, finish):
    server.model = answer_sum
    model_args = f"model={MODEL},base_url={server.url}/v1/completions,tokenizer_backend=remote"

    _, samples = run_lm_eval(
        workspace,
        "--model=local-completions",
        f"--model_args={model_args}",
        "--batch_size=2",
        output_type="loglikelihood",
        metric_list=[{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    )

    # Every token has the logprob -1, and every digit is a token.
    assert [float(sample["filtered_resps"][0][0]) for sample in samples] == [-len(answer) for _, answer in SUMS]
    assert {"/tokenizer_info", "/tokenize", "/v1/completions"} <= {exchange.path for exchange in server.exchanges}
    finish("lm-eval-loglikelihood")
