# For `lightning-robust compare`: UTKFace at 16 px under snow, noise and blur, equal and unequal by age group.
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
      init_args: {severities: [1, 2, 3], preset: imagenet, resamples: 0}
    - class_path: CorruptionEvaluation
      init_args:
        name: outer_harder
        group_severities: {"not (age < 15 or age >= 60)": 1, "age < 15 or age >= 60": 3}
        preset: imagenet
        resamples: 0
    - class_path: CorruptionEvaluation
      init_args:
        name: middle_harder
        group_severities: {"not (age < 15 or age >= 60)": 3, "age < 15 or age >= 60": 1}
        preset: imagenet
        resamples: 0
    - class_path: CorruptionEvaluation
      init_args: {name: snow, corruptions: [snow], severities: [3], preset: imagenet, resamples: 0}
    - class_path: CorruptionEvaluation
      init_args: {name: noise, corruptions: [gaussian_noise], severities: [3], preset: imagenet, resamples: 0}
    - class_path: CorruptionEvaluation
      init_args: {name: blur, corruptions: [gaussian_blur], severities: [3], preset: imagenet, resamples: 0}
shared:
  model: cnn
  model_options: {channels: [8, 16], hidden: 64, activation: tanh}
  optimizer: {class_path: torch.optim.AdamW, init_args: {weight_decay: 1.0}}
  learning_rate: 0.008
  scheduler: CosineDecay
methods:
  ERM:
    class_path: ERM
    candidates: [{learning_rate: 0.004}, {learning_rate: 0.008}, {learning_rate: 0.016}]
  SAM:
    class_path: SAM
    candidates: [{rho: 0.02}, {rho: 0.05}, {rho: 0.1}]
  FairSAM:
    class_path: FairSAM
    candidates: [{rho: 0.02}, {rho: 0.05}, {rho: 0.1}]
  GroupSAM:
    class_path: GroupSAM
    candidates: [{rho: 0.02}, {rho: 0.05}, {rho: 0.1}]
  GroupDRO:
    class_path: GroupDRO
    candidates: [{step_size: 0.001}, {step_size: 0.01}, {step_size: 0.1}]
  FairReg:
    class_path: FairReg
    candidates: [{weight: 0.25}, {weight: 0.5}, {weight: 1.0}]
  PMH:
    class_path: PMH
    init_args: &matched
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
    candidates: &caps [{cap: 0.3}, {cap: 0.6}, {cap: 1.0}]
  PMH, group-balanced:
    class_path: PMH
    init_args: *matched
    data: {sampling: group_balanced}
    candidates: *caps
baseline: SAM
select:
  - corrupted_accuracy
  - degradation_disparity
  - outer_harder_corrupted_accuracy
  - outer_harder_degradation_disparity
  - middle_harder_corrupted_accuracy
  - middle_harder_degradation_disparity
metrics: [accuracy, corrupted_accuracy, degradation_disparity]
seeds: 5
output_dir: runs/corruption_utkface
