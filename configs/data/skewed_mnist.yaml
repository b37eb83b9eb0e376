# MNIST with the digit 8 thinned to a tenth.
data:
  class_path: LongTailedDataModule
  init_args:
    source:
      class_path: MNIST
      init_args:
        root: data
    profile: single
    rare_class: 8
    imbalance_ratio: 10
    batch_size: 128
    augmentation: false
