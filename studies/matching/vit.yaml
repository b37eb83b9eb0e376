# A two-block ViT from scratch on CIFAR-10. Σ comes from the steps of an attack at 2/255.
model:
  class_path: PMH
  init_args:
    model: vit_tiny_patch16_224
    model_options: {patch_size: 8, embed_dim: 64, depth: 2, num_heads: 4, mlp_ratio: 2}
    learning_rate: 0.003
    scheduler: {class_path: CosineDecay, init_args: {warmup: 0.1}}
    covariance:
      class_path: AttackEstimator
      init_args: {rank: 16, max_samples: 512, attack: {eps: 2/255, steps: 3}}
candidates:
  - {weight: 0.3}
  - {weight: 10.0}
  - {weight: 30.0, cap: null}
data:
  class_path: LongTailedDataModule
  init_args:
    source: {class_path: ImageFolder, init_args: {root: data/cifar10}}
    imbalance_ratio: 1
    max_per_class: 1500
    augmentation: false
    batch_size: 128
    eval_batch_size: 500
trainer:
  max_epochs: 6
  limit_val_batches: 0
  callbacks:
    - class_path: AttackEvaluation
      init_args: {attack: {class_path: PGD, init_args: {eps: 2/255, steps: 10}}, max_samples: 2000}
    - class_path: DriftEvaluation
metric: robust_accuracy
seeds: 3
output_dir: runs/matching/vit
