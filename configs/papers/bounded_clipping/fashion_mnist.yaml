# A two-layer CNN on Fashion-MNIST. The paper runs ε = 1, 2 and 4, and tunes the rate, which is our choice here.
model:
  class_path: DPSGD
  init_args:
    model: cnn
    target_epsilon: 2.0
    max_physical_batch_size: 500
    clipping:
      class_path: BoundedAdaptiveClipping
      init_args: {lower_bound: 0.1}
    optimizer:
      class_path: torch.optim.SGD
      init_args: {lr: 2.0}
data:
  class_path: SourceDataModule
  init_args:
    source:
      class_path: FashionMNIST
      init_args: {root: data}
    augmentation: false
    val_fraction: 0
    batch_size: 6000
    eval_batch_size: 500
trainer:
  max_epochs: 50
