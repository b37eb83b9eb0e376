# LFW: smiling by the attribute Male, split by person.
data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: LFW
      init_args:
        root: data/lfw
        target: Smiling
        group: Male
        size: 224
    batch_size: 128
