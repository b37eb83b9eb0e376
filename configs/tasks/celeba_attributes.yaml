# All of CelebA's attributes at once, scored for women and for men. A small network learns from ResNet-18's frozen
# features, which the first run stores in data/cache.
model:
  class_path: ERM
  init_args: {model: mlp, task: multilabel}
data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: FrozenFeatures
      init_args:
        model: resnet18
        input_size: 112
        cache_dir: data/cache
        source:
          class_path: CelebA
          init_args: {root: data/celeba, target: all, group: Male, size: 112}
    batch_size: 128
trainer:
  max_epochs: 15
