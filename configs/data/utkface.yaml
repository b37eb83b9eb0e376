# UTKFace at 32 pixels: gender, for the young and the old against the rest.
data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: UTKFace
      init_args:
        root: data/UTKFace
        target: gender
        group: age < 15 or age >= 60
        size: 32
    batch_size: 128
