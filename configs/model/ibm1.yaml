_target_: seqlab.models.ibm1.IBM1
iterations: 8  # Of EM.
