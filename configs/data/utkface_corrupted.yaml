# Gender by age group at 32 px under snow, noise and blur, at ImageNet-C's strengths.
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
    preset: imagenet
    during_fit: false
