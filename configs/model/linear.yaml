_target_: seqlab.models.linear.Linear
