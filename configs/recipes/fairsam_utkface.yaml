# FairSAM on UTKFace at 32 px: gender, for the young and old against the rest, under Gaussian noise of 0.18.
model:
  class_path: FairSAM
  init_args:
    model: cnn
    rho: 0.05
    learning_rate: 0.002
    scheduler: {class_path: CosineDecay}
data:
  class_path: CorruptedDataModule
  init_args:
    datamodule:
      class_path: DemographicDataModule
      init_args:
        source:
          class_path: UTKFace
          init_args: {root: data/UTKFace, size: 32}
        augmentation: false
        batch_size: 128
        eval_batch_size: 500
    corruptions: [gaussian_noise]
    severities: [3]
    preset: imagenet
trainer:
  max_epochs: 8
