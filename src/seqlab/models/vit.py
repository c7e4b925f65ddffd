"""ViT: Dosovitskiy et al. 2021, "An Image is Worth 16x16 Words". The Transformer's encoder, over `data=images`.

Departures: the head reads the mean of the patches, not a class token (Beyer et al. 2022); there are no biases;
and the position vectors start as large as the patches', not near 0.
"""

from seqlab.models.base import Encoding
from seqlab.models.transformer import TransformerLayers


class ViT(TransformerLayers, Encoding):
    """`Encoding` tells the tasks to use its `encoder()`. configs/model/vit.yaml has its size."""
