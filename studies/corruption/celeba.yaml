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
  precision: bf16-mixed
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
    candidates: [{rho: 0.05}, {rho: 0.2}]
  ERM:
    class_path: ERM
    candidates: [{learning_rate: 0.0007}, {learning_rate: 0.002}]
select: [corrupted_accuracy, degradation_disparity]
metrics: [accuracy, corrupted_accuracy, degradation_disparity, worst_group_class_accuracy]
seeds: 3
output_dir: runs/corruption/celeba
