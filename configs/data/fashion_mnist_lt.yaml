# Fashion-MNIST with a long tail, from 5,000 images down to 50.
data:
  class_path: LongTailedDataModule
  init_args:
    source:
      class_path: FashionMNIST
      init_args:
        root: data
    imbalance_ratio: 100
    max_per_class: 5000
    batch_size: 128
    augmentation: false
