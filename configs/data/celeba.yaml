# CelebA: blond hair by the attribute Male.
data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: CelebA
      init_args:
        root: data/celeba
        target: Blond_Hair
        group: Male
        size: 224
    batch_size: 128
