# HAPT's six activities under a tilted, miscalibrated sensor. Σ comes from stressed copies of the training windows.
model:
  class_path: PMH
  init_args:
    model: {class_path: studies.matching.activity.Network}
    learning_rate: 0.005
    scheduler: {class_path: CosineDecay}
    covariance: {class_path: PairEstimator, init_args: {rank: 48}}
candidates:
  - {weight: 0.03}
  - {weight: 0.3, cap: 1.0}
  - {weight: 3.0, cap: 3.0}
  - {weight: 3.0, cap: null}
  - {weight: 0.1, cap: null, layers: [head]}
data:
  class_path: studies.matching.domains.Domains
  init_args: {reader: studies.matching.activity.read, root: data/hapt}
others:
  training on shifted copies: {class_path: ERM, data: {train_on_shifted: true}}
trainer: {max_steps: 800, limit_val_batches: 0}
metric: shifted_balanced_accuracy
seeds: 5
output_dir: runs/matching/activity
