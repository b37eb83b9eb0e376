# ε = 2 on MNIST with the eights thinned to a tenth: the winner of configs/studies/privacy_skewed_mnist.yaml.
model:
  class_path: DPSGD
  init_args:
    model: mlp
    model_options: {hidden: [48], mean: 0.1307, std: 0.3081}
    target_epsilon: 2.0
    clipping:
      class_path: BoundedAdaptiveClipping
      init_args: {lower_bound: 12.0}
    # These shares are public: they come from the protocol, not from counting the records.
    criterion:
      class_path: BalancedSoftmaxLoss
      init_args: {class_counts: [10, 10, 10, 10, 10, 10, 10, 10, 1, 10]}
    optimizer:
      class_path: torch.optim.SGD
      init_args: {lr: 10.0}
    scheduler: {class_path: CosineDecay}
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
trainer:
  max_epochs: 8
