"""Fine-tunes a language model on a text file with transformers' Trainer, in BF16 and in FP8, and compares."""

import argparse
import gc
import math
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainerState,
    TrainingArguments,
)

import fuse8.torch

HOLD_OUT_EVERY = 10

Examples = list[dict[str, list[int]]]


@dataclass
class Result:
    perplexity_before: float
    perplexity: float
    tokens_per_second: float
    peak_gib: float | None  # PyTorch counts only a GPU's memory.


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self._marks: list[tuple[float, int]] = []

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if args.device.type == "cuda":
            torch.cuda.synchronize()
        self._marks.append((time.perf_counter(), state.num_input_tokens_seen))

    def tokens_per_second(self) -> float:
        """From the end of the first step, which also loads kernels and allocates the optimizer's state."""
        (start, tokens_at_start), (end, tokens) = self._marks[0], self._marks[-1]
        return (tokens - tokens_at_start) / (end - start)


def load_examples(path: Path, model: str, context: int) -> tuple[Examples, Examples]:
    """Training and held-out sequences. The latter come from all over the text, whose end may be untypical."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error
    tokens = AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids
    if len(tokens) < HOLD_OUT_EVERY * context:
        raise ValueError(
            f"{path} has {len(tokens)} tokens; --context {context} needs {HOLD_OUT_EVERY * context}"
        )
    sequences = [tokens[end - context : end] for end in range(context, len(tokens) + 1, context)]
    training = [{"input_ids": sequence, "labels": sequence} for sequence in sequences]
    held_out = training[HOLD_OUT_EVERY - 1 :: HOLD_OUT_EVERY]
    del training[HOLD_OUT_EVERY - 1 :: HOLD_OUT_EVERY]
    return training, held_out


def finetune(training: Examples, held_out: Examples, options: argparse.Namespace, fp8: bool) -> Result:
    gc.collect()  # The last run's model must not count towards this one's peak.
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    positions = getattr(model.config, "max_position_embeddings", math.inf)
    if options.context > positions:
        raise ValueError(f"--context is {options.context}, but {options.model} has {positions} positions")
    if fp8:
        fuse8.torch.convert(model)  # The only difference between the two runs.

    on_gpu, stopwatch = options.device == "cuda", Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=options.steps,
            learning_rate=options.rate,
            per_device_train_batch_size=options.batch,
            per_device_eval_batch_size=options.batch,
            include_num_input_tokens_seen=True,
            save_strategy="no",
            report_to="none",
            use_cpu=not on_gpu,
        )
        trainer = Trainer(
            model, settings, train_dataset=training, eval_dataset=held_out, callbacks=[stopwatch]
        )
        before = math.exp(trainer.evaluate()["eval_loss"])
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        trainer.train()
        peak_gib = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None
        after = math.exp(trainer.evaluate()["eval_loss"])
    return Result(before, after, stopwatch.tokens_per_second(), peak_gib)


def print_table(results: dict[str, Result]) -> None:
    columns = results.values()
    rows = {
        "": list(results),
        "Perplexity before": [f"{result.perplexity_before:.3f}" for result in columns],
        "Perplexity after": [f"{result.perplexity:.3f}" for result in columns],
        "Tokens a second": [f"{result.tokens_per_second:,.0f}" for result in columns],
        "Peak GPU GiB": [f"{result.peak_gib:.2f}" if result.peak_gib else "–" for result in columns],
    }
    for title, cells in rows.items():
        print(f"{title:18}", *(f"{cell:>10}" for cell in cells))


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add(
        "text", type=Path, help="a UTF-8 file, of which a tenth is held out; some megabytes suit the defaults"
    )
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on Hugging Face, or a folder")
    add("--steps", type=int, default=50, help="of each run; the first is not timed")
    add("--batch", type=int, default=16, help="sequences in a step")
    add("--context", type=int, default=1024, help="tokens in a sequence")
    add("--rate", type=float, default=1e-4, help="the learning rate at the start")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="the CPU suits only small sizes")
    options = parser.parse_args(arguments)
    for name, bound in {"steps": 1, "batch": 0, "context": 1, "rate": 0}.items():
        if not bound < getattr(options, name) < math.inf:
            parser.error(f"--{name} must be above {bound}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(
            "PyTorch finds no GPU; try --device cpu --steps 2 --batch 1 --context 32 on a short text"
        )
    return options


def main(arguments: list[str] | None = None) -> dict[str, Result]:
    options = parse_arguments(arguments)
    try:
        training, held_out = load_examples(options.text, options.model, options.context)
        results = {name: finetune(training, held_out, options, name == "fuse8") for name in ("BF16", "fuse8")}
    except (OSError, ValueError) as error:
        sys.exit(f"finetune.py: {error}")
    print_table(results)
    return results


if __name__ == "__main__":
    main()
