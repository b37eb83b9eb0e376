# The digits with a long tail. Needs no download.
data:
  class_path: LongTailedDataModule
  init_args:
    imbalance_ratio: 10
