"""Select a model's contracts from its base classes, and run them."""

from collections.abc import Iterator

from seqlab.errors import SeqlabError
from seqlab.harness.checks.encoder_decoder import EncoderDecoderContracts
from seqlab.harness.checks.other_models import ForecasterContracts, LexiconContracts, StandaloneContracts
from seqlab.harness.checks.results import CheckResult, Contract, run_check
from seqlab.harness.config.components import build_model
from seqlab.models.base import Architecture, Encoding, Forecaster, Generative, Lexicon, Model, Standalone
from seqlab.utils import schema
from seqlab.utils.config import Config


def generate_contracts(model: Model) -> Iterator[Contract]:
    """Yield the contracts of each base class of `model`."""
    if isinstance(model, Encoding):
        encoder_contracts = EncoderDecoderContracts("encoder", model, model.encoder, None)
        if isinstance(model, Architecture):
            # Some encoder parameters may get a gradient only through the decoder, so the other contracts do not apply.
            yield encoder_contracts.make_batch_independence_contract()
            yield from EncoderDecoderContracts("encoder-decoder", model, model.encoder, model.decoder)
        else:
            yield from encoder_contracts
    if isinstance(model, Generative):
        yield from EncoderDecoderContracts("decoder alone", model, None, model.decoder_only)
    if isinstance(model, Forecaster):
        yield from ForecasterContracts(model)
    if isinstance(model, Standalone):
        yield from StandaloneContracts(model)
    if isinstance(model, Lexicon):
        yield from LexiconContracts(model)


def check_model(config: Config) -> list[CheckResult]:
    """Build the model of `config`, and return one result for each of its contracts."""
    model, _ = build_model(config, schema.resolve_code_directory(config["code"]))
    results = [run_check(contract.description, contract.test) for contract in generate_contracts(model)]
    if not results:
        raise SeqlabError(
            f"The model class {type(model).__name__} has no contracts. model._target_ must name a subclass of "
            "Architecture, Encoding, Generative, Forecaster, Standalone or Lexicon from seqlab.models.base."
        )
    return results
