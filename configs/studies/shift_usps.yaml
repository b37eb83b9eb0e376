# For `lightning-robust controls`: MNIST to USPS beside CORAL, with six and nine candidates.
model:
  class_path: PMH
  init_args:
    model: mlp
    learning_rate: 0.002
    scheduler: {class_path: CosineDecay}
    covariance:
      class_path: DomainEstimator
      init_args: {max_samples: 6000}
candidates:
  - {cap: 0.3, covariance: &means {init_args: {align: class_means, rank: 9}}}
  - {cap: 1.0, covariance: *means}
  - {cap: 0.3, covariance: &narrow {init_args: {align: samples, rank: 16}}}
  - {cap: 1.0, covariance: *narrow}
  - {cap: 0.3, covariance: &wide {init_args: {align: samples, rank: 64}}}
  - {cap: 1.0, covariance: *wide}
data:
  class_path: ShiftedDataModule
  init_args:
    source: {class_path: MNIST, init_args: {root: data}}
    shifted_source: {class_path: ImageFolder, init_args: {root: data/usps, channels: 1}}
    augmentation: false
    batch_size: 128
    eval_batch_size: 1000
others:
  CORAL:
    class_path: CORAL
    candidates:
      - {weight: 3}
      - {weight: 30}
      - {weight: 300}
      - {weight: 3000}
      - {weight: 30000}
      - {weight: 0.3, match_means: true}
      - {weight: 3, match_means: true}
      - {weight: 30, match_means: true}
      - {weight: 300, match_means: true}
  ERM on both domains:
    class_path: ERM
    data: {train_on_shifted: true}
trainer: {max_steps: 600, limit_val_batches: 0}
seeds: 3
output_dir: runs/shift_usps
