question: Does vector attention beat scalar attention and max pooling, at equal size?
code: .
base: [data=fashion_points, model=point_transformer, trainer.max_steps=1200, trainer.val_check_interval=600]
axes:
  model.aggregation: [vector, scalar, max]
match: {parameters: model.width}
tune: {optim.lr: [1e-3, 3e-3, 1e-2, 3e-2]}
tune_steps: 300
seeds: [0, 1, 2]
