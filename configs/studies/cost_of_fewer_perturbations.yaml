# For `lightning-robust compare`: what perturbing only every fifth step costs SAM and FairSAM, on UTKFace at 16 px.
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
      init_args: {corruptions: [snow, gaussian_noise, gaussian_blur], severities: [2], preset: imagenet, resamples: 0}
shared:
  model: cnn
  model_options: {channels: [8, 16], hidden: 64, activation: tanh}
  optimizer: {class_path: torch.optim.AdamW, init_args: {weight_decay: 1.0}}
  learning_rate: 0.008
  scheduler: CosineDecay
methods:
  ERM: {class_path: ERM}
  SAM: {class_path: SAM}
  SAM, every fifth step: {class_path: SAM, init_args: {perturb_every: 5}}
  FairSAM: {class_path: FairSAM}
  FairSAM, every fifth step: {class_path: FairSAM, init_args: {perturb_every: 5}}
baseline: SAM
metrics: [accuracy, corrupted_accuracy, degradation_disparity]
seeds: 5
output_dir: runs/cost_of_fewer_perturbations
