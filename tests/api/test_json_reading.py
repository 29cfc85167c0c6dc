"""Read in pieces, a body gives what it gives whole."""

import json
import random

import pytest

from whyphi.http import bodies
from whyphi.http.bodies import LongList, read_json
from whyphi.schemas.errors import InvalidInput, TooLarge

CHARACTERS = ['"', "\\", ",", ":", "[", "]", "{", "}", " ", "a", "é", "\n"]


def made_up(rng, depth):
    def text():
        return "".join(rng.choices(CHARACTERS, k=rng.randrange(9)))

    kind, size = rng.randrange(5 if depth else 3), rng.randrange(7)
    if kind == 3:
        return [made_up(rng, depth - 1) for _ in range(size)]
    if kind == 4:
        return {text(): made_up(rng, depth - 1) for _ in range(size)}
    return [text(), rng.random(), None][kind]


def outcome(data, monkeypatch, piece):
    monkeypatch.setattr(bodies, "PIECE_BYTES", piece)
    try:
        return read_json(data)
    except InvalidInput:
        return None


def test_pieces_agree_with_the_whole_on_good_and_damaged_bodies(monkeypatch):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        content = {"rows": [made_up(rng, 2) for _ in range(5)], "other": made_up(rng, 3)}
        data = json.dumps(content, indent=rng.choice([None, 2]), ensure_ascii=False).encode()
        piece = rng.choice([7, 16, 50, 200])
        assert outcome(data, monkeypatch, piece) == (content, outcome(data, monkeypatch, 10**6)[1])
        at = rng.randrange(len(data))
        damaged = data[:at] + rng.choice(["", *CHARACTERS]).encode() + data[at + rng.randrange(2) :]
        whole = outcome(damaged, monkeypatch, 10**6)
        assert outcome(bytearray(damaged), monkeypatch, piece) == whole
        refused += whole is None
    assert 50 < refused < 250


@pytest.mark.parametrize(
    ("data", "told"),
    [
        (b'{"a": 1, "rows": [1, 2, 3, 4, 5, 6], "a": 2}', "repeats the key"),
        (b'{"rows": [1, 2, 3, 4, 5, 6, {"a": 1, "a": 2}]}', "repeats the key"),
        (b'{"a": 1, "rows": [1, 2, 3, 4, 5, 6], "a": "\\u003A"}', "repeats the key"),
        (b'{"rows": [1, 2, 3, 4, 5, 6, {"a": 1, "a": "\\u003a"}]}', "repeats the key"),
        (b'{"rows": [1, 2, 3, 4, 5, 6, NaN]}', "written null"),
        (b'{"rows": [1, 2, 3, 4, 5, 6, 7, 8,]}', "trailing comma"),
        (b'{"rows": [1, 2, 3, 4, 5, 6, 7, 8', "truncated"),
        (b"[" * 300 + b"]" * 300, "too deeply"),
    ],
)
def test_a_fault_in_any_piece_is_named(monkeypatch, data, told):
    monkeypatch.setattr(bodies, "PIECE_BYTES", 16)
    monkeypatch.setattr(bodies, "_NUMPY_BYTES", 16)
    with pytest.raises(InvalidInput, match=told):
        read_json(data)


def test_a_long_list_is_sliced_like_any_other(monkeypatch):
    monkeypatch.setattr(bodies, "PIECE_BYTES", 64)
    monkeypatch.setattr(bodies, "_KEPT_BYTES", 200)
    rows = [{"b": number, "a": "x" * (100 if number == 70 else 1)} for number in range(100)]
    long = read_json(json.dumps({"rows": rows}).encode(), "rows")[0]["rows"]
    assert isinstance(long, LongList)
    assert (list(long), long[-1]) == (rows, rows[-1])
    for start in range(0, 110, 7):
        assert long[start : start + 13] == rows[start : start + 13]


def test_the_canonical_text_is_the_one_that_stored_idempotency_keys_hashed():
    data = b'{"b": [1.0, "\\u00e9"], "a": {"d": null, "c": 1}}'
    assert read_json(data)[1] == '[[[[[{"a":{"c":1,"d":null},"b":[1.0,"é"]}]]]]]'.encode()


def test_a_list_of_millions_of_numbers_is_refused_before_it_is_split():
    with pytest.raises(TooLarge, match="over 2,000,000 items"):
        read_json(b'{"rows": [' + b"1," * bodies.MAX_CONTAINERS + b"1]}", "rows")
