# Tiny ImageNet with a long tail. Add --data.val_fraction 0 for the published counts.
data:
  class_path: LongTailedDataModule
  init_args:
    source:
      class_path: TinyImageNet
      init_args:
        root: data
    imbalance_ratio: 100
    batch_size: 128
