# As corruption_utkface.yaml, with two age groups of about equal size.
data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: UTKFace
      init_args: {root: data/UTKFace, target: gender, group: age < 30, size: 16}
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
  ERM:
    class_path: ERM
    candidates: [{learning_rate: 0.004}, {learning_rate: 0.008}, {learning_rate: 0.016}]
  SAM:
    class_path: SAM
    candidates: [{rho: 0.02}, {rho: 0.05}, {rho: 0.1}]
  FairSAM:
    class_path: FairSAM
    candidates: [{rho: 0.02}, {rho: 0.05}, {rho: 0.1}]
baseline: SAM
select: [corrupted_accuracy, degradation_disparity]
metrics: [accuracy, corrupted_accuracy, worst_group_corrupted_accuracy, degradation_disparity]
seeds: 5
output_dir: runs/corruption_balanced_groups
