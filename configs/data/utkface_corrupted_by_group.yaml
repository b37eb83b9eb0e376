# Snow, noise and blur on UTKFace, severe for the young and the old and mild for the rest.
data:
  class_path: CorruptedDataModule
  init_args:
    datamodule:
      class_path: DemographicDataModule
      init_args:
        source:
          class_path: UTKFace
          init_args: {root: data/UTKFace, size: 32}
        batch_size: 128
    corruptions: [snow, gaussian_noise, gaussian_blur]
    group_severities: {"not (age < 15 or age >= 60)": 1, "age < 15 or age >= 60": 5}
    preset: imagenet
    during_fit: false
