# Long-tailed CIFAR-10 at ratio 50 under a budget of 8/255, from class folders. Needs the `autoattack` extra.
data:
  class_path: LongTailedDataModule
  init_args:
    source: {class_path: ImageFolder, init_args: {root: data/cifar10}}
    imbalance_ratio: 50
    augmentation: false
    batch_size: 128
    eval_batch_size: 250
trainer:
  max_epochs: 8
  limit_val_batches: 0
  callbacks:
    - class_path: AttackEvaluation
      init_args: {attack: {class_path: PGD, init_args: {steps: 20}}, stages: [test], max_samples: 5000}
    - class_path: AttackEvaluation
      init_args: {attack: {class_path: PGD, init_args: {steps: 20, loss: margin}}, name: margin, max_samples: 5000}
    - class_path: AttackEvaluation
      init_args: {attack: {class_path: AutoAttack}, name: autoattack, max_samples: 500, stages: [test]}
shared:
  model: strided_cnn
  model_options: {std: 0.25}  # With ReLU in place of its tanh, most of this narrow network's units die.
  attack: {class_path: PGD, init_args: {steps: 3}}
  criterion: {class_path: BalancedSoftmaxLoss, init_args: {prior_scale: 1.15}}
  scheduler: {class_path: CosineDecay, init_args: {warmup: 0.15}}
  learning_rate: 0.002
methods:
  AT-BSL:
    class_path: AdversarialTraining
    candidates: &rates [{learning_rate: 0.002}, {learning_rate: 0.004}]
  AT-BSL, discounted:
    class_path: AdversarialTraining
    init_args:
      criterion: {class_path: BalancedSoftmaxLoss, init_args: {prior_scale: 1.15, discount: 0.5}}
    candidates: *rates
  MCAT + Balanced Softmax:
    class_path: MCAT
    candidates: *rates
baseline: AT-BSL
select: margin_balanced_robust_accuracy
metrics:
  - balanced_accuracy
  - worst_class_accuracy
  - balanced_robust_accuracy
  - margin_balanced_robust_accuracy
  - autoattack_balanced_robust_accuracy
  - margin_tail_robust_accuracy
seeds: 3
output_dir: runs/attack_cifar10
