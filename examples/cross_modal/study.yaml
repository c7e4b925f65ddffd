question: Does attention beat concatenation once the sensors are out of line?
code: .
base: [data=road_scene, model=cross_modal, optim.lr=3e-3, trainer.max_steps=2500, trainer.val_check_interval=1250]
axes:
  data.displacement: [0, 4]
  model.fusion: [concatenation, attention, deformable, none]
match: {parameters: model.blocks}
baseline: {model.fusion: concatenation}
seeds: [0, 1, 2]
