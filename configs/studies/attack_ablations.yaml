# MCAT without each of its two terms, in the setting of attack_fashion_mnist.yaml. Nothing is tuned.
data:
  class_path: LongTailedDataModule
  init_args:
    source: {class_path: FashionMNIST, init_args: {root: data}}
    imbalance_ratio: 50
    max_per_class: 3000
    augmentation: false
    batch_size: 128
    eval_batch_size: 1000
trainer:
  max_epochs: 20
  limit_val_batches: 0
  callbacks:
    - class_path: AttackEvaluation
      init_args: {attack: {class_path: PGD, init_args: {eps: 0.1, steps: 20}}, stages: [test]}
    - class_path: AttackEvaluation
      init_args: {attack: {class_path: PGD, init_args: {eps: 0.1, steps: 20, loss: margin}}, name: margin}
shared:
  model: mlp
  model_options: {mean: 0.286, std: 0.353}
  attack: {class_path: PGD, init_args: {eps: 0.1, steps: 3}}
  scheduler: {class_path: CosineDecay}
  learning_rate: 0.004
methods:
  neither term: {class_path: MCAT, init_args: {manifold_weight: 0.0, geometry_weight: 0.0}}
  no geometry: {class_path: MCAT, init_args: {geometry_weight: 0.0}}
  no manifold: {class_path: MCAT, init_args: {manifold_weight: 0.0}}
  MCAT: MCAT
metrics: [margin_balanced_robust_accuracy, margin_tail_robust_accuracy, smallest_class_angle, off_manifold_drift]
seeds: 3
output_dir: runs/attack_ablations
