_target_: point_transformer.PointTransformer
width: 32            # The first stage's width. Each later stage doubles it.
stages: 3
neighbours: 8
aggregation: vector  # vector or scalar attention, or max pooling
