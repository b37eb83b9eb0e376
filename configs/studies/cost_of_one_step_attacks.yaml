# For `lightning-robust compare`: N-FGSM against PGD-10 training, on long-tailed Fashion-MNIST under a budget of 0.1.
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
      init_args: {attack: {class_path: PGD, init_args: {eps: 0.1, steps: 20, loss: margin}}}
shared:
  model: mlp
  model_options: {mean: 0.286, std: 0.353}
  criterion: {class_path: BalancedSoftmaxLoss}
  scheduler: {class_path: CosineDecay}
  learning_rate: 0.004
methods:
  PGD-10:
    class_path: AdversarialTraining
    init_args: {attack: {class_path: PGD, init_args: {eps: 0.1, steps: 10}}}
  N-FGSM:
    class_path: AdversarialTraining
    init_args: {attack: {class_path: NFGSM, init_args: {eps: 0.1}}}
baseline: PGD-10
metrics: [balanced_accuracy, balanced_robust_accuracy, worst_class_accuracy]
seeds: 3
output_dir: runs/cost_of_one_step_attacks
