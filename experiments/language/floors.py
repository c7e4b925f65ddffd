"""Baselines for a language model, computed with a run's tokeniser and test lines.

.venv/bin/python experiments/language/floors.py RUN
"""

import math
import sys
from collections import Counter
from itertools import chain, pairwise

import seqlab
from seqlab.data.tokenizer import END, START
from seqlab.harness.run.experiment import Experiment

DISCOUNTS = (0.5, 0.6, 0.7, 0.8, 0.9)  # The candidates, of which the validation lines select one.
PSEUDOCOUNT = 0.1  # Added to each continuation count, so that an unseen token has a positive probability.

Lines = list[list[int]]


class BigramModel:
    """A bigram model with interpolated Kneser-Ney smoothing."""

    def __init__(self, train_lines: Lines, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.bigram_counts = Counter()
        for line in train_lines:
            self.bigram_counts.update(pairwise([START, *line]))
        self.context_counts = Counter()
        self.successor_counts = Counter()  # The number of distinct tokens that follow each token.
        self.continuation_counts = Counter()  # The number of distinct tokens that precede each token.
        for (context, token), count in self.bigram_counts.items():
            self.context_counts[context] += count
            self.successor_counts[context] += 1
            self.continuation_counts[token] += 1

    def compute_probability(self, context: int, token: int, discount: float) -> float:
        continuation_total = len(self.bigram_counts) + PSEUDOCOUNT * self.vocab_size
        continuation_probability = (self.continuation_counts[token] + PSEUDOCOUNT) / continuation_total
        if self.context_counts[context] == 0:
            return continuation_probability
        discounted_count = max(self.bigram_counts[context, token] - discount, 0)
        redistributed_count = discount * self.successor_counts[context] * continuation_probability
        return (discounted_count + redistributed_count) / self.context_counts[context]

    def compute_perplexity(self, lines: Lines, discount: float) -> float:
        losses = []
        for line in lines:
            for context, token in pairwise([START, *line]):
                losses.append(-math.log(self.compute_probability(context, token, discount)))
        return math.exp(sum(losses) / len(losses))


def count_tokens(lines: Lines) -> Counter:
    """Count each token in `lines`, except END."""
    counts = Counter(chain.from_iterable(lines))
    del counts[END]
    return counts


def main(run_directory: str) -> None:
    data = Experiment(seqlab.load(run_directory).config).data
    data.load()
    (corpus_lines,) = data.corpus.sides
    train_lines = [corpus_lines[index] for index in range(len(corpus_lines.lengths))]
    val_lines = data.loaded_tokenizer.encode([line for (line,) in data.examples["val"]])
    test_lines = data.loaded_tokenizer.encode([line for (line,) in data.examples["test"]])

    model = BigramModel(train_lines, len(data.loaded_tokenizer))
    best_discount = min(DISCOUNTS, key=lambda discount: model.compute_perplexity(val_lines, discount))
    print(f"bigram perplexity: {model.compute_perplexity(test_lines, best_discount):.2f}")

    train_counts = count_tokens(train_lines)
    test_counts = count_tokens(test_lines)
    majority_token = max(train_counts, key=train_counts.get)
    print(f"accuracy of the most frequent piece: {test_counts[majority_token] / test_counts.total():.4f}")


if __name__ == "__main__":
    main(sys.argv[1])
