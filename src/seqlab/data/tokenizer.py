"""A joint subword tokeniser whose decoding restores any text exactly."""

__lazy_modules__ = ["google.protobuf.message", "sentencepiece.sentencepiece_model_pb2"]

import copy
import io
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, Self

import sentencepiece
from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from torch import Tensor

from seqlab.data.text import MAX_LINE_BYTES
from seqlab.errors import SeqlabError
from seqlab.layout import Layout
from seqlab.utils.files import compute_digest
from seqlab.utils.provenance.code_directory import user_code
from seqlab.utils.schema import find_class

PAD, UNKNOWN, START, END = range(4)
MASK = PAD  # PAD occurs only in padding sequences, which are separate from the real ones, so its embedding is unused.
StoredTokenizer = bytes | dict[str, Any]  # The serialised form in a checkpoint.


def previous_tokens(tokens: Tensor, layout: Layout) -> Tensor:
    """Shift tokens right: return the decoder input that predicts `tokens`, in which each sequence begins with START."""
    return tokens.roll(1).masked_fill(layout.positions == 0, START)


class Tokenizer:
    """A sentencepiece model. A subclass may override `options` or any method, but must keep the four special tokens."""

    options: ClassVar[dict[str, Any]] = {}  # These override the options that `fit` passes to sentencepiece's trainer.

    def __init__(self, model: bytes) -> None:
        self.model = model
        self._pieces = sentencepiece.SentencePieceProcessor(model_proto=model)

    @classmethod
    def fit(cls, lines: Iterable[str], vocab_size: int) -> Self:
        """Train a model of at most `vocab_size` pieces on `lines`."""
        options: dict[str, Any] = {
            "model_type": "bpe",  # Unigram pieces depend on the thread count.
            "vocab_size": vocab_size,
            "hard_vocab_limit": False,  # A small corpus may yield fewer pieces.
            # These three preserve every character: the defaults normalise some, and map others to UNKNOWN.
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
            "byte_fallback": True,
            "max_sentence_length": MAX_LINE_BYTES,  # Longer lines would be skipped silently.
            "pad_id": PAD,
            "unk_id": UNKNOWN,
            "bos_id": START,
            "eos_id": END,
            "minloglevel": 2,
        }
        options |= cls.options
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=model, **options)
        except (RuntimeError, ValueError) as error:
            match = re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error))
            if not match:
                raise
            raise SeqlabError(
                f"data.vocab_size={vocab_size} is too small: the characters of the text need at least {match[1]}."
            ) from error
        return cls(model.getvalue())

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Load a user's sentencepiece model, and give it the special token ids of this module."""
        try:
            model = ModelProto.FromString(path.read_bytes())
            _move_special_pieces_first(model)
            return cls(model.SerializeToString())
        except (DecodeError, RuntimeError) as error:
            raise SeqlabError(f"data.tokenizer names {path}, which is not a sentencepiece .model file.") from error

    def stored(self) -> StoredTokenizer:
        """Serialise the tokeniser for a checkpoint. For a subclass, the result includes the class name."""
        cls = type(self)
        if cls is Tokenizer:
            return self.model
        return {"_target_": f"{cls.__module__}.{cls.__name__}", "model": self.model}

    @staticmethod
    def restore(stored: StoredTokenizer) -> "Tokenizer":
        """Deserialise the value that the method `stored` returned."""
        if isinstance(stored, bytes):
            return Tokenizer(stored)
        tokenizer_class = find_class(stored["_target_"], Tokenizer, user_code.directory)
        return tokenizer_class(stored["model"])

    def __len__(self) -> int:
        return self._pieces.get_piece_size()

    def compute_digest(self) -> str:
        """Return a short hash of the pieces and their ids."""
        return compute_digest(self._pieces.id_to_piece(list(range(len(self)))))[:12]

    def encode(self, lines: list[str]) -> list[list[int]]:
        """Return the token ids of each of `lines`, followed by END."""
        if not lines:
            return []
        return self._pieces.encode(lines, add_eos=True)

    def decode(self, tokens: list[int]) -> str:
        return self._pieces.decode(tokens)

    def spell(self, tokens: list[int]) -> list[str]:
        """Convert ids to tokens: return a printable label for each of `tokens`."""
        labels: list[str] = []
        for is_byte, group in groupby(tokens, self._pieces.is_byte):
            pieces = self._pieces.id_to_piece(list(group))
            if is_byte:
                pieces = _convert_byte_pieces(pieces)
            labels.extend(map(_format_piece, pieces))
        return labels

    def find_tokens_without_leading_space(self, previous_token: int) -> list[int]:
        """Return the tokens whose text does not begin with a space when they follow `previous_token`."""
        expected_prefix = self.decode([previous_token]) + " "
        tokens = [PAD, UNKNOWN, START, END]
        for token in range(END + 1, len(self)):
            if not self.decode([previous_token, token]).startswith(expected_prefix):
                tokens.append(token)
        return tokens

    def get_suppressed_token_ids(self) -> list[int]:
        """Return the tokens that search must not generate. A line break would shift every later line of a file."""
        return [PAD, UNKNOWN, START, *self._control_tokens]

    @cached_property
    def _control_tokens(self) -> list[int]:
        """The byte tokens and pieces whose text contains a line feed, a carriage return or NUL."""
        tokens = [self._pieces.piece_to_id(f"<0x{byte:02X}>") for byte in b"\n\r\0"]
        for token in range(END + 1, len(self)):
            if token not in tokens and re.search(r"[\n\r\0]", self.decode([token])):
                tokens.append(token)
        return tokens


def _move_special_pieces_first(model: Any) -> None:
    """Give the special pieces of the `ModelProto` the ids PAD, UNKNOWN, START and END, and add any that it lacks."""
    spec = model.trainer_spec
    spec.pad_id = PAD
    spec.unk_id = UNKNOWN
    spec.bos_id = START
    spec.eos_id = END
    pieces = {piece.piece: copy.copy(piece) for piece in model.pieces}
    special_pieces = []
    for name in (spec.pad_piece, spec.unk_piece, spec.bos_piece, spec.eos_piece):
        special_pieces.append(pieces.pop(name, ModelProto.SentencePiece(piece=name, type="CONTROL")))
    for token in (PAD, START, END):
        special_pieces[token].type = ModelProto.SentencePiece.CONTROL
    del model.pieces[:]
    model.pieces.extend([*special_pieces, *pieces.values()])


def _convert_byte_pieces(pieces: list[str]) -> list[str]:
    """Replace each of the consecutive byte `pieces`, such as `<0xE2>`, by the character that it is a part of."""
    text = bytes(int(piece[1:-1], 16) for piece in pieces).decode(errors="surrogateescape")
    characters = []
    for character in text:
        byte_count = len(character.encode(errors="surrogateescape"))
        label = character if character.isprintable() else "?"
        characters.extend([label] * byte_count)
    return characters


def _format_piece(piece: str) -> str:
    if piece == "<pad>":
        return "[mask]"
    label = piece.strip("▁")
    if not label:
        return "_"  # The piece is only whitespace.
    return label
