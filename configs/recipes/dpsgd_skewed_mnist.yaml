# Bounded adaptive clipping at ε = 2 on MNIST with the eights thinned to a tenth.
model:
  class_path: DPSGD
  init_args:
    model: mlp
    model_options: {hidden: [64]}
    target_epsilon: 2.0
    clipping:
      class_path: BoundedAdaptiveClipping
      init_args: {lower_bound: 0.1}
    optimizer:
      class_path: torch.optim.SGD
      init_args: {lr: 8.0}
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
