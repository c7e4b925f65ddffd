from seqlab.models.seq2seq import Seq2Seq


class Mine(Seq2Seq):
    """A user's own model, outside the package."""
