# For `lightning-robust controls`: attack directions on Fashion-MNIST beside PGD training, each with three candidates.
model:
  class_path: PMH
  init_args:
    model: mlp
    learning_rate: 0.002
    scheduler: {class_path: CosineDecay}
    covariance:
      class_path: AttackEstimator
      init_args:
        rank: 64
        max_samples: 1024
        attack: {eps: 0.1, steps: 5}
candidates:
  - {weight: 0.3}
  - {weight: 3, cap: 1.0}
  - {weight: 3, cap: 1.0, layers: [head]}
data:
  class_path: SourceDataModule
  init_args:
    source: {class_path: FashionMNIST, init_args: {root: data}}
    augmentation: false
    batch_size: 128
    eval_batch_size: 1000
others:
  PGD training:
    class_path: AdversarialTraining
    init_args:
      attack: {eps: 0.1, steps: 5}
    candidates:
      - {learning_rate: 0.001}
      - {learning_rate: 0.002}
      - {learning_rate: 0.004}
trainer:
  max_epochs: 6
  limit_train_batches: 100
  limit_val_batches: 0
  callbacks:
    - class_path: AttackEvaluation
      init_args:
        attack: {class_path: PGD, init_args: {eps: 0.1, steps: 20}}
        max_samples: 2000
metric: robust_accuracy
seeds: 3
output_dir: runs/shift_attack
