# CIFAR-10-LT at ratio 100. Add --data.val_fraction 0 for the published counts.
data:
  class_path: LongTailedDataModule
  init_args:
    source:
      class_path: CIFAR10
      init_args:
        root: data
    imbalance_ratio: 100
    batch_size: 128
