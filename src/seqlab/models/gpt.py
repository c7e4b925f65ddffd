"""GPT: Radford et al. 2019, "Language Models are Unsupervised Multitask Learners". The Transformer's decoder alone.

Departures: by default positions are rotary, not learned, and there are no biases.
"""

from seqlab.models.base import Generative
from seqlab.models.transformer import TransformerLayers


class GPT(TransformerLayers, Generative):
    """`Generative` tells the tasks to use its `decoder_only()`. configs/model/gpt.yaml has its size."""
