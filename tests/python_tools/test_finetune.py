"""examples/finetune.py with its default model, at a size for the CPU."""

import pytest

import finetune

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = ["--device", "cpu", "--steps", "2", "--batch", "1", "--context", "16"]
SENTENCE = "Purple anvils whisper under the seventh lagoon of cheese. "


def test_the_converted_model_learns_as_bf16_does(tmp_path, capsys):
    path = tmp_path / "text.txt"
    path.write_text(SENTENCE * 16)
    bf16, fp8 = finetune.main([str(path), *SMALL, "--rate", "3e-4"]).values()
    assert fp8.perplexity_before != bf16.perplexity_before
    assert fp8.perplexity_before == pytest.approx(bf16.perplexity_before, rel=0.3)
    for result in (bf16, fp8):
        assert 1 < result.perplexity < result.perplexity_before / 10
        assert result.tokens_per_second > 0
    table = [line.split() for line in capsys.readouterr().out.splitlines()[-5:]]
    assert table[0] == ["BF16", "fuse8"]
    assert table[2] == ["Perplexity", "after", f"{bf16.perplexity:.3f}", f"{fp8.perplexity:.3f}"]


def test_every_tenth_sequence_is_held_out_and_not_trained_on(tmp_path):
    path = tmp_path / "text.txt"
    # Each digit is a token, and the byte order mark is none.
    path.write_text("".join(f"{number:02}" for number in range(20)) + "7", encoding="utf-8-sig")
    decode = finetune.AutoTokenizer.from_pretrained(MODEL).decode
    training, held_out = (
        [int(decode(example["labels"])) for example in part]
        for part in finetune.load_examples(path, MODEL, 2)
    )
    assert (training, held_out) == ([*range(9), *range(10, 19)], [9, 19])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"No such file.*text\.txt"),
        (b"", "has 0 tokens; --context 16 needs 160"),
        (b"123", "has 3 tokens"),
        (b"caf\xe9", r"text\.txt is not UTF-8"),
    ],
)
def test_unusable_texts_are_refused(content, message, tmp_path):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        finetune.main([str(path), *SMALL])


@pytest.mark.parametrize(("flag", "value"), [("--steps", "1"), ("--context", "1"), ("--rate", "nan")])
def test_bad_options_are_refused(flag, value, capsys):
    with pytest.raises(SystemExit):
        finetune.main(["text.txt", *SMALL, flag, value])
    assert f"{flag} must be above" in capsys.readouterr().err
