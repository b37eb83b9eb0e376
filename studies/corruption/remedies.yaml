# Untuned remedies for one named corruption, on the data and network of configs/studies/corruption_utkface.yaml.
data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: UTKFace
      init_args: {root: data/UTKFace, target: gender, group: age < 15 or age >= 60, size: 16}
    test_fraction: 0.3
    val_fraction: 0.25
    augmentation: false
    batch_size: 128
    eval_batch_size: 500
trainer:
  max_epochs: 6
  limit_val_batches: 0
  callbacks:
    - class_path: CorruptionEvaluation
      init_args: {corruptions: [snow], severities: [3], preset: imagenet, resamples: 0}
shared:
  model: cnn
  model_options: {channels: [8, 16], hidden: 64, activation: tanh}
  optimizer: {class_path: torch.optim.AdamW, init_args: {weight_decay: 1.0}}
  learning_rate: 0.008
  scheduler: CosineDecay
methods:
  augmentation:
    class_path: AugmentedTraining
    init_args:
      transform: &snow
        class_path: lightning_robust.corruptions.RandomCorruption
        init_args: {corruptions: [snow], severities: [3], preset: imagenet}
  ERM: {class_path: ERM}
  FairSAM: {class_path: FairSAM}
  PMH:
    class_path: PMH
    init_args:
      covariance: &estimate {class_path: AugmentationEstimator, init_args: {rank: 32, transforms: [*snow]}}
  augmentation + PMH:
    class_path: PMH
    init_args: {covariance: *estimate}
    data:
      augmentation:
        - class_path: RandomCorruption
          init_args: {corruptions: [snow], severities: [3], preset: imagenet, p: 0.5}
metrics: [accuracy, corrupted_accuracy, degradation_disparity]
seeds: 3
output_dir: runs/corruption/remedies
