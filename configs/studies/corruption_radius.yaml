# SAM and FairSAM across the radius ρ, in the setting of corruption_utkface.yaml. Nothing is tuned.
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
shared:
  model: cnn
  model_options: {channels: [8, 16], hidden: 64, activation: tanh}
  optimizer: {class_path: torch.optim.AdamW, init_args: {weight_decay: 1.0}}
  learning_rate: 0.008
  scheduler: CosineDecay
methods:
  SAM, ρ = 0.02: {class_path: SAM, init_args: {rho: 0.02}}
  FairSAM, ρ = 0.02: {class_path: FairSAM, init_args: {rho: 0.02}}
  SAM, ρ = 0.05: {class_path: SAM, init_args: {rho: 0.05}}
  FairSAM, ρ = 0.05: {class_path: FairSAM, init_args: {rho: 0.05}}
  SAM, ρ = 0.1: {class_path: SAM, init_args: {rho: 0.1}}
  FairSAM, ρ = 0.1: {class_path: FairSAM, init_args: {rho: 0.1}}
  SAM, ρ = 0.2: {class_path: SAM, init_args: {rho: 0.2}}
  FairSAM, ρ = 0.2: {class_path: FairSAM, init_args: {rho: 0.2}}
baseline: SAM, ρ = 0.05
metrics: [accuracy, corrupted_accuracy, worst_group_corrupted_accuracy, degradation_disparity]
seeds: 5
output_dir: runs/corruption_radius
