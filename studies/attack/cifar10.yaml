# Long-tailed CIFAR-10 at ratio 50 under a budget of 8/255, trained with one-step attacks.
data:
  class_path: LongTailedDataModule
  init_args:
    source: {class_path: ImageFolder, init_args: {root: data/cifar10}}
    imbalance_ratio: 50
    batch_size: 128
    eval_batch_size: 250
trainer:
  max_epochs: 20
  limit_val_batches: 0
  plugins: {class_path: studies.precision.fastest}
  callbacks:
    - class_path: AttackEvaluation
      init_args: {attack: &margin {class_path: PGD, init_args: {steps: 20, loss: margin}}, name: margin, max_samples: 5000}
    # These two attack the same images, so their difference is what PGD overlooks.
    - class_path: AttackEvaluation
      init_args: {attack: *margin, name: few, max_samples: 150, stages: [test]}
    - class_path: AttackEvaluation
      init_args: {attack: {class_path: AutoAttack}, name: autoattack, max_samples: 150, stages: [test]}
shared:
  model: {class_path: studies.attack.cnn.SmallCNN}
  attack: {class_path: NFGSM}
  criterion: {class_path: BalancedSoftmaxLoss}
  optimizer: {class_path: torch.optim.AdamW, init_args: {fused: true, weight_decay: 0.05}}
  scheduler: {class_path: CosineDecay, init_args: {warmup: 0.15}}
  learning_rate: 0.01
methods:
  AT-BSL:
    class_path: AdversarialTraining
    candidates: &priors [{criterion.prior_scale: 1.0}, {criterion.prior_scale: 1.15}]
  MCAT:
    class_path: MCAT
    init_args: {warmup_epochs: 4, refit_every: 4, geometry_weight: 0.03}
    candidates: *priors
  AT-BSL, budgets and discount:
    class_path: AdversarialTraining
    init_args:
      class_budgets: adaptive
      least_budget: 0.6
      criterion: {class_path: BalancedSoftmaxLoss, init_args: {discount: 0.5}}
    candidates: *priors
baseline: AT-BSL
select: margin_balanced_robust_accuracy
metrics:
  - balanced_accuracy
  - worst_class_accuracy
  - margin_balanced_robust_accuracy
  - few_balanced_robust_accuracy
  - autoattack_balanced_robust_accuracy
  - smallest_class_angle
seeds: 3
output_dir: runs/attack/cifar10
