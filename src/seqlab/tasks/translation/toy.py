"""The built-in synthetic translation data."""

from dataclasses import dataclass
from random import Random
from typing import Annotated

from annotated_types import Ge, Le, Len

from seqlab.bounds import Count, Whole
from seqlab.errors import SeqlabError
from seqlab.tasks.translation.generated import Generated, Pairs
from seqlab.tasks.translation.toy_grammar import MIN_WORDS, generate_sentence_pair

WordCount = Annotated[int, Ge(MIN_WORDS), Le(1_000)]
_MAX_DRAWS_PER_PAIR = 50


@dataclass(kw_only=True, eq=False)
class Toy(Generated):
    """English-German pairs from a small grammar. No pair occurs in two splits."""

    words: Annotated[list[WordCount], Len(2, 2)]
    test_words: Annotated[list[WordCount], Len(2, 2)] | None
    train_pairs: Count
    scored_pairs: Count
    seed: Whole

    def __post_init__(self) -> None:
        super().__post_init__()
        if {self.src_lang, self.tgt_lang} != {"en", "de"}:
            raise SeqlabError(
                f"data=toy translates between en and de, but data.src_lang={self.src_lang} and "
                f"data.tgt_lang={self.tgt_lang}."
            )

    def get_cache_key(self) -> object:
        if type(self) is not Toy:  # A subclass may depend on further settings.
            return super().get_cache_key()
        return [self.src_lang, self.words, self.test_words, self.train_pairs, self.scored_pairs, self.seed]

    def generate(self) -> Pairs:
        rng = Random(self.seed)
        test_words = self.words if self.test_words is None else self.test_words
        # The training pairs are drawn first, so that the size of the test set does not change them.
        train = _sample_pairs(rng, self.train_pairs, self.words, excluded=set())
        val = _sample_pairs(rng, self.scored_pairs, self.words, excluded=set(train))
        test = _sample_pairs(rng, self.scored_pairs, test_words, excluded={*train, *val})
        splits = {"train": train, "val": val, "test": test}
        if self.src_lang == "de":
            for split, pairs in splits.items():
                splits[split] = [(german, english) for english, german in pairs]
        return splits


def _sample_pairs(
    rng: Random, pair_count: int, word_range: list[int], excluded: set[tuple[str, str]]
) -> list[tuple[str, str]]:
    """Draw `pair_count` pairs that are not in `excluded`, with English lengths in the inclusive `word_range`."""
    pairs = []
    for _ in range(_MAX_DRAWS_PER_PAIR * pair_count):
        pair = generate_sentence_pair(rng, rng.randint(min(word_range), max(word_range)))
        if pair not in excluded:
            pairs.append(pair)
            if len(pairs) == pair_count:
                return pairs
    raise SeqlabError(
        f"There are too few sentences of {word_range} words for {pair_count:,} pairs that occur in no other split. "
        "Increase data.words."
    )
