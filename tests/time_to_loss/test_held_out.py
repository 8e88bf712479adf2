import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpu_receipts.experiments.workload.held_out import split
from gpu_receipts.experiments.workload.stream import Stream


def stream(documents, source):
    ids = np.array([token for document in documents for token in (*document, 0)])
    return Stream(ids, ids == 0, source, whole=True)


def documents(part):
    return [tuple(ids[:-1]) for ids in np.split(part.ids, np.flatnonzero(part.ends) + 1)[:-1]]


def drawn(random):
    distinct = [tuple(random.integers(1, 50, random.integers(1, 40))) for _ in range(300)]
    return distinct + [distinct[at] for at in random.integers(0, 300, random.integers(0, 600))]


@given(st.integers(0, 2**32), st.sampled_from(["text", "jsonl"]))
def test_no_document_is_on_both_sides_and_none_is_lost(seed, source):
    random = np.random.default_rng(seed)
    all_of_them = drawn(random)
    random.shuffle(all_of_them)
    training, held = map(documents, split(stream(all_of_them, source), 500))
    assert training == [document for document in all_of_them if document not in held]
    assert {*training, *held} == {*all_of_them}
    assert len(held) == len({*held})
    assert 500 <= sum(len(document) + 1 for document in held) < 2000


def test_the_order_of_records_has_no_say():
    records = drawn(np.random.default_rng(0))
    forward, backward = (documents(split(stream(order, "jsonl"), 500)[1]) for order in (records, records[::-1]))
    assert {*forward} == {*backward}


def test_a_token_file_with_no_ends_that_repeats_itself_does_not_leak():
    ids = np.tile(np.random.default_rng(0).integers(1, 256, 20000).astype(np.uint8), 2)
    training, held = split(Stream(ids, np.zeros(len(ids), bool), "bin", whole=True), 2000)
    passages = [bytes(one) for one in documents(held) if len(one) > 16]
    assert len(passages) > 3
    assert [passage for passage in passages if passage in training.ids.tobytes()] == []


def test_a_footer_that_ends_every_passage_does_not_take_them_all_with_it():
    random = np.random.default_rng(0)
    lines = [tuple(random.integers(1, 50, 20)) for _ in range(200)]
    for token in range(1, 100):
        footer = (token,) * 30
        whole = stream([one for at in range(0, 200, 5) for one in (*lines[at : at + 5], footer)], "text")
        assert len(split(whole, 400)[1].ids) < 400 + 31
