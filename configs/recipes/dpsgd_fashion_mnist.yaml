# A small tanh CNN at ε = 3, δ = 1e-5 on all of Fashion-MNIST's training images.
model:
  class_path: DPSGD
  init_args:
    model: strided_cnn
    model_options: {mean: 0.286, std: 0.353}
    target_epsilon: 3.0
    target_delta: 1.0e-5
    max_physical_batch_size: 256
    clipping:
      class_path: BoundedAdaptiveClipping
      init_args: {lower_bound: 4.0}
    optimizer:
      class_path: torch.optim.SGD
      init_args: {lr: 0.8, momentum: 0.9}
    scheduler:
      class_path: CosineDecay
data:
  class_path: SourceDataModule
  init_args:
    source:
      class_path: FashionMNIST
      init_args: {root: data}
    augmentation: false
    val_fraction: 0
    batch_size: 2048
trainer:
  max_epochs: 40
