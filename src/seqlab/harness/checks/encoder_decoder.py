"""The contracts of encoders and decoders, which take packed sequences of vectors."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqlab.harness.checks.module_contracts import (
    LEARNING_DESCRIPTION,
    RELOAD_DESCRIPTION,
    Inputs,
    ModuleContracts,
    ToyTask,
    find_first_different_row,
)
from seqlab.harness.checks.results import Contract, ContractViolation, PerformanceWarning
from seqlab.layout import Layout
from seqlab.models.base import Memory, Network
from seqlab.models.decoding import IDENTITY_SEARCH, REORDERING_SEARCH, accepts_cache, decode, find_first_cache_mismatch

_LONG_LENGTH = 70  # Exceeds every length at which attention switches to another kernel.
_CACHE_TOLERANCE = 1e-5
_TOY_VOCAB_SIZE = 6
_TOY_BATCH_SIZE = 32
_TOY_LENGTH = 3


def _pack_sequences(sequences: list[Tensor]) -> tuple[Tensor, Layout]:
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    return torch.cat(sequences), Layout.of(lengths)


def _pack_inputs(sources: list[Tensor], targets: list[Tensor]) -> Inputs:
    """Return the arguments of `EncoderDecoder.forward` for two lists of (T, D) sequences."""
    return (*_pack_sequences(sources), *_pack_sequences(targets))


class EncoderDecoder(nn.Module):
    """An encoder, a decoder or both, with one `forward`. Without a decoder, the output is the encoder's states."""

    def __init__(self, encoder: nn.Module | None, decoder: nn.Module | None) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder

    def encode(self, source: Tensor, layout: Layout) -> Memory | None:
        if self.encoder is None:
            return None
        return self.encoder(source, layout)

    def forward(self, source: Tensor, source_layout: Layout, target: Tensor, target_layout: Layout) -> Tensor:
        memory = self.encode(source, source_layout)
        if self.decoder is not None:
            return decode(self.decoder, target, target_layout, memory)
        assert memory is not None
        return memory.states


class EncoderDecoderContracts(ModuleContracts):
    """The contracts of the modules that `build_encoder` and `build_decoder` return. One of the two may be None."""

    # Under autocast, token embeddings output float32 and input projections output bf16.
    bf16_input_dtypes = (torch.float32, torch.bfloat16)

    def __init__(
        self,
        network_name: str,
        model: Network,
        build_encoder: Callable[[], nn.Module] | None,
        build_decoder: Callable[[], nn.Module] | None,
    ) -> None:
        super().__init__(network_name)
        self.model = model
        self.build_encoder = build_encoder
        self.build_decoder = build_decoder

    def __iter__(self) -> Iterator[Contract]:
        yield self.make_contract("gives one finite vector for each token, the same each time", self.check_output)
        yield self.make_batch_independence_contract()
        if self.build_decoder is not None:
            yield self.make_contract("never lets later targets affect earlier outputs", self.check_causality)
            if self.build_encoder is not None:
                yield self.make_contract("reads the source", self.check_source_dependence)
            yield self.make_contract(
                "gives the full pass's output from its cache, also after beams are reordered", self.check_cache
            )
        yield from self.make_training_contracts()
        yield self.make_contract(RELOAD_DESCRIPTION, self.check_reload)
        yield self.make_contract(LEARNING_DESCRIPTION, self.check_learning)

    def build_network(self) -> EncoderDecoder:
        encoder = None if self.build_encoder is None else self.build_encoder()
        decoder = None if self.build_decoder is None else self.build_decoder()
        return EncoderDecoder(encoder, decoder)

    def make_sequences(self, *lengths: int, dtype: torch.dtype = torch.float64) -> list[Tensor]:
        """Return a random (T, D) sequence for each of `lengths`, truncated to the model's maximum length."""
        sequences = []
        for length in lengths:
            if self.model.max_sequence_length is not None:
                length = min(length, self.model.max_sequence_length)
            sequences.append(torch.randn(length, self.model.width, dtype=dtype))
        return sequences

    def make_inputs(self, dtype: torch.dtype) -> Inputs:
        return _pack_inputs(self.make_sequences(4, 7, 5, dtype=dtype), self.make_sequences(5, 3, 6, dtype=dtype))

    def make_fast_path_inputs(self) -> list[Inputs]:
        # The kernel depends on the sequence length, and on whether the batch has padding.
        batches = []
        for lengths in [(5, 5), (_LONG_LENGTH, 9), (_LONG_LENGTH,)]:
            sequences = self.make_sequences(*lengths)
            batches.append(_pack_inputs(sequences, sequences))
        return batches

    def make_toy_task(self, network: nn.Module) -> ToyTask:
        """Return the task of predicting, at the last position, the token at the first position."""
        embedding = nn.Embedding(_TOY_VOCAB_SIZE, self.model.width)
        head = nn.Linear(self.model.width, _TOY_VOCAB_SIZE)

        def compute_loss() -> Tensor:
            sources, targets = torch.randint(_TOY_VOCAB_SIZE, (2, _TOY_BATCH_SIZE, _TOY_LENGTH))
            tokens = targets if self.build_encoder is None else sources
            # The token occurs twice, so that a model without position encodings can identify it too.
            tokens[:, 0] = tokens[:, 1]
            states = network(*_pack_inputs(list(embedding(sources)), list(embedding(targets))))
            last_states = states[_TOY_LENGTH - 1 :: _TOY_LENGTH]
            return F.cross_entropy(head(last_states), tokens[:, 0])

        module = nn.ModuleList([network, embedding, head])
        return ToyTask("repeat a token from an earlier position", module, compute_loss, target_loss=0.3)

    @torch.no_grad()
    def check_output(self) -> None:
        """Check that the output has the packed shape (N, D), is finite, and is deterministic in eval mode."""
        network = self.build_float64_network()
        sequences = self.make_sequences(3, 7)
        output = network(*_pack_inputs(sequences, sequences))
        expected_shape = tuple(torch.cat(sequences).shape)
        if output.shape != expected_shape:
            raise ContractViolation(
                f"The output has shape {tuple(output.shape)}, but (N, D) = {expected_shape} is expected. Convert a "
                "padded output with `layout.unpad`."
            )
        if not output.isfinite().all():
            raise ContractViolation(
                "The output contains NaN or infinity. The usual cause is a softmax over a row in which every key is "
                "masked."
            )
        second_output = network(*_pack_inputs(sequences, sequences))
        if find_first_different_row(output, second_output) is not None:
            raise ContractViolation(
                "In eval mode, two calls with the same input gave different outputs. Apply dropout and noise only "
                "`if self.training`."
            )

    @torch.no_grad()
    def check_batch_independence(self) -> None:
        network = self.build_float64_network()
        sources = self.make_sequences(2, _LONG_LENGTH, 9)
        targets = self.make_sequences(6, 3, _LONG_LENGTH)
        aligned_inputs = sources if self.build_decoder is None else targets
        output_lengths = [len(sequence) for sequence in aligned_inputs]
        batched_outputs = network(*_pack_inputs(sources, targets)).split(output_lengths)
        for source, target, batched_output in zip(sources, targets, batched_outputs, strict=True):
            unbatched_output = network(*_pack_inputs([source], [target]))
            position = find_first_different_row(unbatched_output, batched_output)
            if position is not None:
                raise ContractViolation(
                    f"The output at position {position} of a sequence of length {len(batched_output)} changed in a "
                    "batch with longer sequences. A layer reads padding or other sequences. Check that the mask is "
                    "applied before the softmax."
                )

    @torch.no_grad()
    def check_causality(self) -> None:
        network = self.build_float64_network()
        sources = self.make_sequences(5, 7)
        for length, changed_position in [(8, 5), (8, 1), (_LONG_LENGTH, _LONG_LENGTH - 1)]:
            target, other_target = self.make_sequences(length, 4)
            output_before = network(*_pack_inputs(sources, [target, other_target]))
            changed_position = min(changed_position, len(target) - 1)
            target[changed_position] = torch.randn(self.model.width)
            output_after = network(*_pack_inputs(sources, [target, other_target]))

            position = find_first_different_row(output_before, output_after)
            if position is None:
                raise ContractViolation(
                    f"No output changed when target {changed_position} did. The decoder ignores its input."
                )
            if position < changed_position:
                raise ContractViolation(
                    f"The output at position {position} changed when target {changed_position} did. The decoder sees "
                    "the future: it will score well in training and fail in search. Mask later keys, or pad on the "
                    "left only."
                )

    @torch.no_grad()
    def check_source_dependence(self) -> None:
        network = self.build_float64_network()
        targets = self.make_sequences(4)
        first_output = network(*_pack_inputs(self.make_sequences(5), targets))
        second_output = network(*_pack_inputs(self.make_sequences(5), targets))
        if find_first_different_row(first_output, second_output) is None:
            raise ContractViolation("Two different sources gave the same output. The decoder does not use `memory`.")

    @torch.no_grad()
    def check_cache(self) -> None:
        """Compare incremental decoding with the full forward pass, without and with reordering of the beams."""
        network = self.build_network().double().eval()
        decoder = network.decoder
        assert decoder is not None
        if not accepts_cache(decoder):
            raise PerformanceWarning(
                "The decoder's `forward` has no `cache` parameter, so search decodes the whole prefix at each step."
            )
        memory = network.encode(*_pack_sequences(self.make_sequences(3, 6, 4)))
        example_vector = torch.empty(self.model.width, dtype=torch.float64)

        step = find_first_cache_mismatch(decoder, memory, example_vector, IDENTITY_SEARCH, _CACHE_TOLERANCE)
        if step is not None:
            raise PerformanceWarning(
                f"At step {step}, decoding with the cache differs from decoding the whole prefix, so search will run "
                "without a cache. A cached call receives only the newest token: store the state of earlier tokens in "
                "the cache, and count positions from `layout.position_offset`."
            )
        step = find_first_cache_mismatch(decoder, memory, example_vector, REORDERING_SEARCH, _CACHE_TOLERANCE)
        if step is not None:
            raise ContractViolation(
                f"The cached output was correct until the beams were reordered before step {step}. Store each "
                "hypothesis's state in `cache.states` or with `cache.extend`, with hypotheses on axis 0, and never in "
                "an attribute of the module."
            )
