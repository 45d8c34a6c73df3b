"""Compares the throughput of whynext's local chat model with unbatched calls to the same model through transformers.

Each runs in a separate process, with the same prompt, greedy decoding and stopping criterion. Loading is not timed.
"""

import argparse
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from whynext.intentions.prompts import INTENTION_PROMPT, format_basket_request, format_product_line
from whynext.io.readers.events import read_catalog, read_events
from whynext.llm.factory import DEFAULT_CHAT_MODEL, create_chat_model
from whynext.llm.hub import locate_model

SESSION_COUNT = 32
BASELINE_SAMPLING_INTERVAL = 16  # The baseline is slow, so it gets only every nth request.
BYTES_PER_KIB = 1024
BYTES_PER_GB = 1e9


def time_local_chat_model(requests: list[str]) -> float:
    """Return the seconds that whynext's local chat model takes to complete `requests`, after a warm-up."""
    chat = create_chat_model(None, None)
    list(chat.complete(INTENTION_PROMPT, ["- Teapot"], attempt=0))
    start_time = time.perf_counter()
    list(chat.complete(INTENTION_PROMPT, requests, attempt=0))
    return time.perf_counter() - start_time


def time_transformers_baseline(requests: list[str]) -> float:
    """Return the seconds that `generate` takes to complete `requests` with a batch size of 1, after a warm-up."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model_directory = locate_model(DEFAULT_CHAT_MODEL).directory
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    # Emulated bfloat16 is slower than float32.
    dtype = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
    model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=dtype)
    model.generate(**tokenizer("Warm up", return_tensors="pt"), max_new_tokens=2, use_cache=True)

    start_time = time.perf_counter()
    for request in requests:
        messages = INTENTION_PROMPT.build_messages(request)
        prompt_text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        inputs = tokenizer(prompt_text + INTENTION_PROMPT.opening, add_special_tokens=False, return_tensors="pt")

        def has_all_lines(token_ids, _scores, prompt_length=inputs.input_ids.shape[1]):
            completion = tokenizer.decode(token_ids[0, prompt_length:])
            return torch.tensor([completion.count("\n") >= INTENTION_PROMPT.lines])

        model.generate(
            **inputs,
            max_new_tokens=INTENTION_PROMPT.tokens,
            stopping_criteria=[has_all_lines],
            do_sample=False,
            use_cache=True,
        )
    return time.perf_counter() - start_time


def measure_throughput(time_requests: Callable[[list[str]], float], requests: list[str]) -> tuple[float, float]:
    """Return the requests per second, and the peak resident memory of this process in GB."""
    throughput = len(requests) / time_requests(requests)
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return throughput, peak_kib * BYTES_PER_KIB / BYTES_PER_GB


def run_in_subprocess(label: str, time_requests: Callable[[list[str]], float], requests: list[str]) -> float:
    """Run `measure_throughput` in a new process, print its results, and return the throughput."""
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        throughput, peak_gb = executor.submit(measure_throughput, time_requests, requests).result()
    print(f"{label}: {len(requests)} sessions, {throughput:.3f} a second, peak {peak_gb:.1f} GB", flush=True)
    return throughput


def sample_requests(events_path: str, catalog_path: str) -> list[str]:
    """Return the intention requests of `SESSION_COUNT` random sessions."""
    events = read_events(events_path).frame.select("session", "item")
    events = events.join(read_catalog(catalog_path).frame, on="item", maintain_order="left")
    sessions = events.group_by("session", maintain_order=True).agg("title").sample(SESSION_COUNT, seed=0)
    return [
        format_basket_request([format_product_line(title, None, None, None, None) for title in titles])
        for titles in sessions["title"]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events")
    parser.add_argument("items")
    options = parser.parse_args()
    requests = sample_requests(options.events, options.items)
    local_throughput = run_in_subprocess("embedded", time_local_chat_model, requests)
    baseline_requests = requests[::BASELINE_SAMPLING_INTERVAL]
    baseline_throughput = run_in_subprocess("one_at_a_time", time_transformers_baseline, baseline_requests)
    print(f"{DEFAULT_CHAT_MODEL}: {local_throughput / baseline_throughput:.1f} times as fast")


if __name__ == "__main__":
    main()
