# The same corruptions, mild for the first group and severe for the second.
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
    group_severities: [1, 5]
    preset: imagenet
    during_fit: false
