# FairFace: gender by race, tested on the publisher's validation set.
data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: FairFace
      init_args:
        root: data/fairface
        target: gender
        group: race
        size: 224
    batch_size: 128
