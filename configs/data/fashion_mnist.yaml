# Fashion-MNIST as published.
data:
  class_path: SourceDataModule
  init_args:
    source:
      class_path: FashionMNIST
      init_args:
        root: data
    batch_size: 128
