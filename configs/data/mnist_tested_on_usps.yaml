# Train on MNIST and test on USPS, kept as image files in data/usps/{train,test}/<digit>.
data:
  class_path: SourceDataModule
  init_args:
    source:
      class_path: MNIST
      init_args:
        root: data
    test_source:
      class_path: ImageFolder
      init_args:
        root: data/usps
    batch_size: 128
    augmentation: false
