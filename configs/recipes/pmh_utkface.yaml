# PMH matched to snow, noise and blur, on group-balanced batches: the winner of configs/studies/corruption_utkface.yaml.
model:
  class_path: PMH
  init_args:
    model: cnn
    model_options: {channels: [8, 16], hidden: 64, activation: tanh}
    optimizer: {class_path: torch.optim.AdamW, init_args: {weight_decay: 1.0}}
    learning_rate: 0.008
    scheduler: {class_path: CosineDecay}
    weight: 1.0
    layers: [head]
    covariance:
      class_path: AugmentationEstimator
      init_args:
        rank: 128
        max_samples: 256
        transforms:
          - class_path: RandomCorruption
            init_args: {corruptions: [snow], severities: [2], preset: imagenet}
          - class_path: RandomCorruption
            init_args: {corruptions: [gaussian_noise], severities: [2], preset: imagenet}
          - class_path: RandomCorruption
            init_args: {corruptions: [gaussian_blur], severities: [2], preset: imagenet}
data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: UTKFace
      init_args: {root: data/UTKFace, target: gender, group: age < 15 or age >= 60, size: 16}
    sampling: group_balanced
    test_fraction: 0.3
    val_fraction: 0.25
    augmentation: false
    batch_size: 128
    eval_batch_size: 500
trainer:
  max_epochs: 6
  callbacks:
    - class_path: CorruptionEvaluation
      init_args: {severities: [1, 2, 3], preset: imagenet, during_fit: false}
