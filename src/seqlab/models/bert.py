"""BERT: Devlin et al. 2019, "Pre-training of Deep Bidirectional Transformers". The Transformer's encoder alone.

On `data=text` it learns to fill masks. Departures: no next-sentence loss, segments or class token; no layer
between the encoder and the output; and by default Pre-LN, rotary positions and no biases.
"""

from seqlab.models.base import Encoding
from seqlab.models.transformer import TransformerLayers


class BERT(TransformerLayers, Encoding):
    """`Encoding` tells the tasks to use its `encoder()`. configs/model/bert.yaml has its size."""
