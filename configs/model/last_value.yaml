_target_: seqlab.models.naive.LastValue
