# Long-tailed Fashion-MNIST at ratio 50 under a budget of 0.1. Needs the `autoattack` extra.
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
    - &pgd
      class_path: AttackEvaluation
      init_args: {attack: {class_path: PGD, init_args: {eps: 0.1, steps: 20}}, stages: [test]}
    - &margin
      class_path: AttackEvaluation
      init_args: {attack: {class_path: PGD, init_args: {eps: 0.1, steps: 20, loss: margin}}, name: margin}
shared:
  model: mlp
  model_options: {mean: 0.286, std: 0.353}
  attack: {class_path: PGD, init_args: {eps: 0.1, steps: 3}}
  scheduler: {class_path: CosineDecay}
  learning_rate: 0.004
methods:
  AT-BSL:
    class_path: AdversarialTraining
    init_args: &balanced {criterion: {class_path: BalancedSoftmaxLoss}}
    candidates: &rates [{learning_rate: 0.002}, {learning_rate: 0.004}, {learning_rate: 0.008}]
    trainer: &with_autoattack
      callbacks:
        - *pgd
        - *margin
        - class_path: AttackEvaluation
          init_args:
            attack: {class_path: AutoAttack, init_args: {eps: 0.1}}
            name: autoattack
            max_samples: 1000
            stages: [test]
  AT-BSL, discounted:
    class_path: AdversarialTraining
    init_args: *balanced
    candidates:
      - {criterion: {init_args: {discount: 0.4}}}
      - {criterion: {init_args: {discount: 0.55, prior_scale: 1.1}}}
      - {criterion: {init_args: {discount: 0.5}}, weight_perturbation: 0.005}
    trainer: *with_autoattack
  MCAT + Balanced Softmax:
    class_path: MCAT
    init_args: *balanced
    candidates: *rates
    trainer: *with_autoattack
  MCAT:
    class_path: MCAT
    candidates: *rates
  PGD training:
    class_path: AdversarialTraining
    candidates: *rates
  AT-BSL + AWP:
    class_path: AdversarialTraining
    init_args: *balanced
    candidates: [{weight_perturbation: 0.002}, {weight_perturbation: 0.005}, {weight_perturbation: 0.01}]
  TRADES + Balanced Softmax:
    class_path: TRADES
    init_args: *balanced
    candidates: [{kl_weight: 3.0}, {kl_weight: 6.0}, {kl_weight: 12.0}]
  RoBal:
    class_path: RoBal
    candidates: [{}, {prior_scale: 1.0}, {prior_scale: 1.0, kl_weight: 2.0}]
  REAT:
    class_path: REAT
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
output_dir: runs/attack_fashion_mnist
