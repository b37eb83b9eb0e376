# CIFAR-100 as published.
data:
  class_path: SourceDataModule
  init_args:
    source:
      class_path: CIFAR100
      init_args:
        root: data
    batch_size: 128
