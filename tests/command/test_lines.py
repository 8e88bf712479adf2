"""Reading a program's output: bytes to lines, and lines to events."""

import hashlib
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_receipts.experiments.command import lines
from gpu_receipts.experiments.command.lines import KEYS, Event, ProtocolError, from_json, from_pattern
from gpu_receipts.experiments.command.listen import MAX_LINE_BYTES, Splitter


def split(chunks):
    splitter = Splitter("standard output")
    return [(line.number, line.text) for chunk in [*filter(None, chunks), b""] for line in splitter.feed(chunk, 0.0)]


@given(st.sampled_from(["\n", "\r\n", "\r"]), st.booleans(), st.booleans(), st.lists(st.integers(0, 30)))
def test_line_ends_a_bom_and_the_size_of_reads_change_nothing(end, bom, ended, cuts):
    data = ("\ufeff" * bom + end.join(["één", "", "  ", "two"]) + end * ended).encode()
    cuts = [0, *sorted(cuts), len(data)]
    assert split(data[a:b] for a, b in itertools.pairwise(cuts)) == [(1, "één"), (4, "two")]


def test_a_line_has_a_limit():
    assert len(split([b"x" * MAX_LINE_BYTES])) == 1
    with pytest.raises(ProtocolError, match="over 1 MiB"):
        split([b"x" * MAX_LINE_BYTES, b"x"])


def test_bytes_that_are_not_text_still_tell_two_outputs_apart():
    events = [from_pattern(split([data])[0][1], "(?P<output>.*)") for data in (b"\xff", b"\xfe")]
    assert events[0].output != events[1].output


@pytest.mark.parametrize(
    ("line", "event"),
    [
        ('{"tokens": 512, "loss": 2.5, "lr": 0.1}', Event({"tokens": 512}, [2.5])),
        ('\x1b[32m {"tokens": "4,096", "milliseconds": 250}\x1b[0m', Event({"tokens": 4096, "seconds": 0.25})),
        ('{"audio_seconds": 1.5, "text": ""}', Event({"audio_seconds": 1.5}, text="")),
        ('{"output": "abc"}', Event(output=hashlib.sha256(b"abc").hexdigest())),
        ('{"text": "\\u001b[32msure\\u001b[0m"}', Event(text="sure")),
        ('{"start": true}', Event(start=True)),
        ('{"start": 1.5, "text": "a segment"}', Event(text="a segment")),
        ('{"packet": 0}', Event(packet=True)),
        *((f'{{"loss": {loss}}}', Event(losses=[None])) for loss in ("NaN", "-Infinity", "null", "1e99", "9" * 400)),
        *((line, None) for line in ("loading", "[1]", "{'loss': 2.5}", '{"lr": 1}', '{"config": {"tokens": 1}}', "{")),
    ],
)
def test_json_lines(line, event):
    assert from_json(line) == event


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"tokens": 512, "text": "private', "not valid JSON"),
        ('{"tokens": "private"}', "tokens that is not a number"),
        ('{"tokens": true}', "not a number"),
        ('{"tokens": 1.5}', "whole number"),
        ('{"tokens": -1}', "expected 0 to"),
        ('{"seconds": NaN}', "expected 0 to"),
        ('{"seconds": "1,500"}', "no comma"),
        ('{"text": ["private"]}', "not a string"),
        ('{"output": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_line_is_named_and_never_quoted(line, cause):
    with pytest.raises(ProtocolError, match=cause) as error:
        from_json(line)
    assert "private" not in str(error.value)


@given(
    st.dictionaries(
        st.sampled_from(KEYS),
        st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=3),
    )
)
def test_any_json_object_is_read_within_bounds_or_refused(values):
    try:
        event = from_json(json.dumps(values))
    except ProtocolError:
        return
    assert (event is None) == (not values)
    assert event is None or all(0 <= amount <= lines.MAX_AMOUNT for amount in event.amounts.values())


def test_structured_outputs_are_compared_by_content():
    a, b, c = (from_json(f'{{"output": {v}}}').output for v in ('{"a": [1], "b": 2}', '{"b":2,"a":[1]}', '{"a":[2]}'))
    assert a == b != c


@pytest.mark.parametrize(
    ("pattern", "line", "event"),
    [
        (
            r"loss (?P<loss>\S+).*\| (?P<milliseconds>[\d.]+) ms",
            "step 3/70 | loss 5.25 (+nanz)| lr 3e-04 | 125.0 ms | 61.2% bf16 MFU",
            Event({"seconds": 0.125}, [5.25]),
        ),
        (
            r"'loss': '?(?P<loss>[^,']+).*'num_input_tokens_seen': (?P<total_tokens>\d+)",
            "{'loss': '2.5', 'epoch': '0.1', 'num_input_tokens_seen': 8192}",
            Event({"total_tokens": 8192}, [2.5]),
        ),
        (r"loss=(?P<loss>\S+)", "loss=\x1b[31mnan\x1b[0m", Event(losses=[None])),
        (r"(?P<start>ready)|(?P<packet>chunk)", "chunk 4", Event(packet=True)),
        (r"step \d+", "step 4", Event()),
        (r"step \d+", "saving", None),
    ],
)
def test_patterns(pattern, line, event):
    assert from_pattern(line, pattern) == event


def test_a_pattern_that_would_never_end_is_given_up(monkeypatch):
    monkeypatch.setattr(lines, "MATCH_SECONDS", 0.02)
    with pytest.raises(ProtocolError, match="simplify the pattern"):
        from_pattern("a" * 200 + "!", r"^(a|aa)+$")
