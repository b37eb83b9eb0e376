# Bounded adaptive clipping at ε = 2 on MNIST with the eights thinned to a tenth.
model:
  class_path: DPSGD
  init_args:
    model: mlp
    model_options: {hidden: [64], activation: tanh}
    target_epsilon: 2.0
    clipping:
      class_path: BoundedAdaptiveClipping
      init_args: {lower_bound: 2.0}
    optimizer:
      class_path: torch.optim.SGD
      init_args: {lr: 8.0, weight_decay: 0}
    scheduler:
      class_path: lightning_robust.schedules.CosineDecay
data:
  class_path: LongTailedDataModule
  init_args:
    source:
      class_path: MNIST
      init_args: {root: data/MNIST/raw}
    profile: single
    rare_class: 8
    imbalance_ratio: 10
    augmentation: false
    batch_size: 3000
trainer:
  max_epochs: 18
