# CIFAR-10 as published.
data:
  class_path: SourceDataModule
  init_args:
    source:
      class_path: CIFAR10
      init_args:
        root: data
    batch_size: 128
