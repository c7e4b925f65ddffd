_target_: seqlab.models.naive.Seasonal
