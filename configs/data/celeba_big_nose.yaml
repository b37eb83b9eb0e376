# CelebA: Big_Nose by Young.
data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: CelebA
      init_args:
        root: data/celeba
        target: Big_Nose
        group: Young
        size: 224
    batch_size: 128
