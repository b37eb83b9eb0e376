# Blond hair by sex in CelebA at 64 px, under snow, noise and blur. ResNet-18's last stage is fine-tuned.
data:
  class_path: DemographicDataModule
  init_args:
    source: {class_path: CelebA, init_args: {root: data/celeba, target: Blond_Hair, group: Male, size: 64}}
    augmentation: false
    batch_size: 128
    eval_batch_size: 500
trainer:
  max_epochs: 2
  limit_val_batches: 0
  plugins: {class_path: studies.precision.fastest}
  callbacks:
    - class_path: CorruptionEvaluation
      init_args: {severities: [3], resamples: 0}
shared:
  model: {class_path: studies.corruption.resnet.LastStage}
  optimizer: {class_path: torch.optim.AdamW, init_args: {fused: true}}
  learning_rate: 0.002
  scheduler: CosineDecay
methods:
  SAM:
    class_path: SAM
    candidates: [{rho: 0.05}, {rho: 0.02}]
  FairSAM:
    class_path: FairSAM
    candidates: [{sharpness: first_order}, {sharpness: second_order}]
  ERM:
    class_path: ERM
    candidates: &rates [{learning_rate: 0.002}, {learning_rate: 0.005}]
  GroupDRO:
    class_path: GroupDRO
    candidates: [{step_size: 0.01}, {step_size: 0.1}]
  augmentation:
    class_path: ERM
    data:
      augmentation:
        - class_path: RandomCorruption
          init_args: {corruptions: [snow, gaussian_noise, gaussian_blur], severities: [3], p: 0.5}
    candidates: *rates
  PMH:
    class_path: PMH
    init_args:
      inject_at: frozen
      refresh_every: 0
      layers: [head]
      covariance:
        class_path: AugmentationEstimator
        init_args:
          rank: 128
          max_samples: 512
          transforms:
            - {class_path: RandomCorruption, init_args: {corruptions: [snow], severities: [3]}}
            - {class_path: RandomCorruption, init_args: {corruptions: [gaussian_noise], severities: [3]}}
            - {class_path: RandomCorruption, init_args: {corruptions: [gaussian_blur], severities: [3]}}
    candidates: [{cap: 0.3}, {cap: null, weight: 1.0}]
select: [corrupted_accuracy, degradation_disparity]
metrics: [accuracy, corrupted_accuracy, degradation_disparity, worst_group_class_accuracy]
seeds: 3
output_dir: runs/corruption/celeba
