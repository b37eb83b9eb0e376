# Blond hair by gender, with a severity per group. The optimizer and the length of training are this library's choice.
model:
  class_path: FairSAM
  init_args:
    model: resnet18
    pretrained: true
    rho: 0.05
    learning_rate: 0.0001
    scheduler: {class_path: CosineDecay}
data:
  class_path: CorruptedDataModule
  init_args:
    datamodule:
      class_path: DemographicDataModule
      init_args:
        source:
          class_path: CelebA
          init_args: {root: data/celeba, target: Blond_Hair, group: Male}
        batch_size: 128
        num_workers: 4
    corruptions: [snow, gaussian_noise, gaussian_blur]
    during_fit: false
    group_severities: {not Male: 1, Male: 5}
trainer:
  max_epochs: 10
