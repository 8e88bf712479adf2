"""The three kinds of parity."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_receipts.experiments.command.evidence import Vocabulary, sha256
from gpu_receipts.experiments.command.lines import ProtocolError
from gpu_receipts.receipts.evidence import Parity
from gpu_receipts.receipts.gate.outputs import edit_distance, judge_outputs
from gpu_receipts.receipts.schema import Gate

GATE = Gate(loss_tolerance=0.01, max_wer=0.2)
A, B = "a" * 64, "b" * 64


@given(*[st.lists(st.integers(0, 3), max_size=80)] * 2)
def test_the_edit_distance_is_that_of_the_plain_table(a, b):
    row = list(range(len(b) + 1))
    for i, word in enumerate(a, 1):
        above, row = row, [i]
        for j, other in enumerate(b, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (word != other)))
    assert edit_distance(a, b) == row[-1]


@pytest.mark.parametrize(
    ("ours", "theirs", "rate"),
    [
        ("It\u2019s  the CAT, isn't it?", "it's the cat 'isn't' it", 0),
        ("cafe\u0301", "café", 0),
        ("one two three four", "one two three four five", 0.2),
        ("one to three and four five", "one two three four five", 0.4),
        ("", "one two", 1),
        ("今天天气不好", "今天天气很好。", 1 / 6),
        ("नमस्ते दुनिया", "नमस्ते दुनियो", 0.5),
    ],
)
def test_word_error_rates(ours, theirs, rate):
    words = Vocabulary()
    found = judge_outputs(*(Parity(transcripts=[words.transcript(text)]) for text in (ours, theirs)), GATE)
    assert (found.errors["wer"], found.passed) == (pytest.approx(rate), rate <= 0.2)


def test_a_transcript_has_a_limit():
    with pytest.raises(ProtocolError, match="20,001 words"):
        Vocabulary().transcript("a " * 20_001)


@pytest.mark.parametrize(
    ("ours", "theirs", "passed", "failure"),
    [
        ({"losses": [4.03, 2.0]}, {"losses": [4.0, 2.0]}, True, ""),
        ({"losses": [4.0, 2.03]}, {"losses": [4.0, 2.0]}, False, "loss 2 is off by 0.015"),
        ({"losses": [0.009]}, {"losses": [0.001]}, True, ""),
        ({"losses": [None]}, {"losses": [None]}, False, "loss 1 is not finite"),
        ({"losses": [1.0]}, {"losses": [None]}, False, "the baseline's loss 1"),
        ({"losses": [4.0]}, {"losses": [4.0, 2.0]}, False, "1 losses against the baseline's 2"),
        ({"outputs": [A, B]}, {"outputs": [A, B]}, True, ""),
        ({"outputs": [B, A]}, {"outputs": [A, B]}, False, "2 of 2 outputs differ"),
        ({"outputs": [A], "losses": [1.0]}, {"outputs": [B], "losses": [1.0]}, False, "outputs differ"),
        ({"transcripts": [[]]}, {"transcripts": [[]]}, False, "no words"),
        ({}, {"losses": [1.0]}, None, ""),
        ({"losses": [1.0]}, {"outputs": [A]}, None, ""),
    ],
)
def test_verdicts(ours, theirs, passed, failure):
    found = judge_outputs(Parity(**ours), Parity(**theirs), GATE)
    assert found.passed is passed
    assert failure in "".join(found.failures)


def test_a_folder_is_hashed_by_its_names_and_bytes(tmp_path):
    def folder(name, files):
        for file, content in files.items():
            (tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / file).write_text(content)
        return sha256(tmp_path / name)

    plain = folder("a", {"x/1": "one"})
    assert plain == folder("b", {"x/1": "one", ".git/HEAD": "", "x/__pycache__/m.pyc": ""})
    assert len({plain, folder("c", {"x/2": "one"}), folder("d", {"x/1": "two"})}) == 3
