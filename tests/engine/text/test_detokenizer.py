import random

import pytest

from headrace.engine.text.detokenizer import Detokenizer

FRAGMENTS = [
    "one",
    " two",
    " three",
    " ",
    "  ",
    ",",
    "\n",
    "é",
    " é",
    "龘",
    "🦦",
    "\u2028",
    "\ufffd",
    "A",
    "ing",
    "👩‍👧",
]


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def stream(tokenizer, token_ids, prompt_ids=(), stop=(), **options):
    """Every piece, the flushed one last."""
    detokenizer = Detokenizer(tokenizer, list(prompt_ids), stop, **options)
    return [*map(detokenizer.push, token_ids), detokenizer.flush()]


def test_pieces_continue_the_prompt_wherever_it_ends(tokenizer):
    rng = random.Random(0)
    for _ in range(400):
        token_ids = encode(tokenizer, "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 20))))
        cut = rng.randrange(len(token_ids))
        # What the prompt alone releases is known, since it holds back just an unfinished character.
        prompt_text = "".join(stream(tokenizer, token_ids[:cut])[:-1])
        answer = "".join(stream(tokenizer, token_ids[cut:], token_ids[:cut]))
        assert prompt_text + answer == tokenizer.decode(token_ids)


def test_any_byte_level_tokens_equal_the_whole_decode(byte_level):
    rng = random.Random(1)
    fragments = [
        token_id for token_id in range(byte_level.get_vocab_size()) if "\ufffd" in byte_level.decode([token_id])
    ]
    for _ in range(500):
        pools = rng.choices([fragments, range(20), range(50_000)], [3, 1, 2], k=30)
        token_ids = [rng.choice(pool) for pool in pools]
        assert "".join(stream(byte_level, token_ids)) == byte_level.decode(token_ids)


def test_special_and_unknown_ids_give_no_text_and_cost_no_space(tokenizer):
    rng = random.Random(2)
    for _ in range(100):
        token_ids = encode(tokenizer, "".join(rng.choices(FRAGMENTS, k=6)))
        mixed = list(token_ids)
        for textless in (0, 1, 2, 900_000):
            mixed.insert(rng.randint(0, len(mixed)), textless)
        assert "".join(stream(tokenizer, mixed)) == tokenizer.decode(token_ids)


@pytest.mark.parametrize("character", ["龘", "🦦", "\u2028"])
def test_a_character_of_several_tokens_comes_out_whole(tokenizer, character):
    pieces = stream(tokenizer, encode(tokenizer, f"one{character * 2}"))
    assert [piece for piece in pieces if piece] == ["one", character, character]


def test_a_leading_space_belongs_to_a_continuation_only(byte_fallback):
    prompt_ids, answer_ids = encode(byte_fallback, "one"), encode(byte_fallback, "two")
    assert "".join(stream(byte_fallback, answer_ids, prompt_ids)) == " two"
    assert "".join(stream(byte_fallback, answer_ids, prompt_ids, continues_prompt=False)) == "two"


def test_an_answer_cut_in_mid_character_ends_with_a_replacement(tokenizer):
    pieces = stream(tokenizer, encode(tokenizer, "one🦦")[:-1])
    assert ("".join(pieces[:-1]), pieces[-1]) == ("one", "\ufffd")


class CountingTokenizer:
    def __init__(self, tokenizer):
        self.id_to_token = tokenizer.id_to_token
        self.tokenizer = tokenizer
        self.num_decoded = 0

    def decode(self, token_ids, **options):
        self.num_decoded += len(token_ids)
        return self.tokenizer.decode(token_ids, **options)


def test_endless_invalid_bytes_keep_flowing_at_a_constant_cost(tokenizer):
    lead_byte = tokenizer.token_to_id("<0xF0>") or tokenizer.token_to_id("ð")
    counting = CountingTokenizer(tokenizer)
    pieces = stream(counting, [lead_byte] * 1000, prompt_ids=encode(tokenizer, "one") * 100_000)
    assert pieces == ["", *["\ufffd"] * 1000]
    assert counting.num_decoded < 3000


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        (("ree, fo",), "one, two, th"),
        (("four", "two"), "one, "),
        (("hre", " three"), "one, two,"),
        (("one",), ""),
        (("four!",), "one, two, three, four"),
    ],
)
def test_text_ends_before_the_earliest_stop_string(tokenizer, stop, text):
    assert "".join(stream(tokenizer, encode(tokenizer, "one, two, three, four"), stop=stop)) == text


def test_only_a_possible_start_of_a_stop_string_is_held_back(tokenizer):
    rng = random.Random(3)
    alphabet = ["a", "b", " ", "🦦"]
    for _ in range(400):
        stop = tuple("".join(rng.choices(alphabet, k=rng.randint(2, 5))) for _ in range(rng.randint(1, 3)))
        token_ids = encode(tokenizer, "".join(rng.choices(alphabet, k=25)))
        detokenizer, seen, sent = Detokenizer(tokenizer, [], stop), "", ""
        for token_id, piece in zip(token_ids, stream(tokenizer, token_ids), strict=False):
            seen += piece
            sent += detokenizer.push(token_id)
            matches = [seen.index(string) for string in stop if string in seen]
            assert detokenizer.stopped == bool(matches)
            if matches:
                assert sent + detokenizer.flush() == seen[: min(matches)]
                break
            held = max(size for string in stop for size in range(len(string)) if seen.endswith(string[:size]))
            assert sent == seen[: len(seen) - held]
        else:
            assert sent + detokenizer.flush() == seen


def test_a_stop_string_in_the_prompt_does_not_count(tokenizer):
    token_ids = encode(tokenizer, "one two three")
    assert "".join(stream(tokenizer, token_ids[2:], token_ids[:2], stop=("two", "o t"))) == " three"


def test_a_match_that_may_not_stop_is_passed_over_for_good(tokenizer):
    one, two, three, two_again = encode(tokenizer, "one two three two")
    detokenizer = Detokenizer(tokenizer, [], ("two", "two four"))
    assert [detokenizer.push(token_id, may_stop=False) for token_id in (one, two)] == ["one", " "]
    assert (detokenizer.push(three), detokenizer.stopped) == ("two three", False)
    assert (detokenizer.push(two_again), detokenizer.stopped) == (" ", True)


def test_a_match_may_begin_before_stopping_is_allowed(tokenizer):
    one, two = encode(tokenizer, "one two")
    detokenizer = Detokenizer(tokenizer, [], ("ne tw",))
    assert (detokenizer.push(one, may_stop=False), detokenizer.push(two), detokenizer.stopped) == ("o", "", True)
