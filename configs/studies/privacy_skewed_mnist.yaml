# Clipping rules at ε = 2 on MNIST with the eights thinned to a tenth. The tuning is not covered by ε.
data:
  class_path: LongTailedDataModule
  init_args:
    source: {class_path: MNIST, init_args: {root: data}}
    profile: single
    rare_class: 8
    imbalance_ratio: 10
    augmentation: false
    batch_size: 1500
    eval_batch_size: 2000
trainer: {max_epochs: 8, limit_val_batches: 0}
shared:
  model: mlp
  model_options: {hidden: [48], mean: 0.1307, std: 0.3081}
  target_epsilon: 2.0
  optimizer: {class_path: torch.optim.SGD}
  scheduler: {class_path: CosineDecay}
methods:
  unbounded:
    class_path: DPSGD
    init_args:
      clipping: {class_path: BoundedAdaptiveClipping, init_args: {lower_bound: 0.0}}
    candidates: &rates
      - {optimizer: {init_args: {lr: 6.0}}}
      - {optimizer: {init_args: {lr: 9.0}}}
      - {optimizer: {init_args: {lr: 13.0}}}
      - {optimizer: {init_args: {lr: 19.0}}}
  AUTO:
    class_path: DPSGD
    init_args:
      clipping: {class_path: AutomaticClipping}
    candidates: *rates
  constant:
    class_path: DPSGD
    init_args:
      clipping: {class_path: ConstantClipping}
    candidates: &bounds
      - {clipping: {init_args: {bound: 0.5}}, optimizer: {init_args: {lr: 13.0}}}
      - {clipping: {init_args: {bound: 2.0}}, optimizer: {init_args: {lr: 12.0}}}
      - {clipping: {init_args: {bound: 12.0}}, optimizer: {init_args: {lr: 10.0}}}
      - {clipping: {init_args: {bound: 24.0}}, optimizer: {init_args: {lr: 14.0}}}
  floor 0.1:
    class_path: DPSGD
    init_args:
      clipping: {class_path: BoundedAdaptiveClipping, init_args: {lower_bound: 0.1}}
    candidates: *rates
  tuned floor:
    class_path: DPSGD
    init_args:
      clipping: {class_path: BoundedAdaptiveClipping}
    candidates: &floors
      - {clipping: {init_args: {lower_bound: 0.5}}, optimizer: {init_args: {lr: 13.0}}}
      - {clipping: {init_args: {lower_bound: 2.0}}, optimizer: {init_args: {lr: 12.0}}}
      - {clipping: {init_args: {lower_bound: 12.0}}, optimizer: {init_args: {lr: 10.0}}}
      - {clipping: {init_args: {lower_bound: 24.0}}, optimizer: {init_args: {lr: 14.0}}}
  constant + Balanced Softmax:
    class_path: DPSGD
    init_args:
      clipping: {class_path: ConstantClipping}
      criterion: &public_prior
        class_path: BalancedSoftmaxLoss
        init_args: {class_counts: [10, 10, 10, 10, 10, 10, 10, 10, 1, 10]}
    candidates: *bounds
  tuned floor + Balanced Softmax:
    class_path: DPSGD
    init_args:
      clipping: {class_path: BoundedAdaptiveClipping}
      criterion: *public_prior
    candidates: *floors
select: [balanced_accuracy, worst_class_accuracy]
metrics: [balanced_accuracy, worst_class_accuracy, epsilon]
baseline: unbounded
seeds: 5
tuning_seeds: 2
output_dir: runs/privacy_skewed_mnist
