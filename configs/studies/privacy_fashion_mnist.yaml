# Clipping rules at ε = 2 on Fashion-MNIST. The tuning is not covered by ε.
data:
  class_path: SourceDataModule
  init_args:
    source: {class_path: FashionMNIST, init_args: {root: data}}
    augmentation: false
    batch_size: 1500
    eval_batch_size: 2000
trainer: {max_epochs: 8, limit_val_batches: 0}
shared:
  model: mlp
  model_options: {hidden: [48], mean: 0.286, std: 0.353}
  target_epsilon: 2.0
  optimizer: {class_path: torch.optim.SGD}
  scheduler: {class_path: CosineDecay}
methods:
  unbounded:
    class_path: DPSGD
    init_args:
      clipping: {class_path: BoundedAdaptiveClipping, init_args: {lower_bound: 0.0}}
    candidates: &rates
      - {optimizer: {init_args: {lr: 4.0}}}
      - {optimizer: {init_args: {lr: 6.0}}}
      - {optimizer: {init_args: {lr: 9.0}}}
      - {optimizer: {init_args: {lr: 13.0}}}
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
      - {clipping: {init_args: {bound: 2.0}}, optimizer: {init_args: {lr: 8.0}}}
      - {clipping: {init_args: {bound: 8.0}}, optimizer: {init_args: {lr: 6.0}}}
      - {clipping: {init_args: {bound: 16.0}}, optimizer: {init_args: {lr: 8.0}}}
      - {clipping: {init_args: {bound: 32.0}}, optimizer: {init_args: {lr: 10.0}}}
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
      - {clipping: {init_args: {lower_bound: 2.0}}, optimizer: {init_args: {lr: 8.0}}}
      - {clipping: {init_args: {lower_bound: 8.0}}, optimizer: {init_args: {lr: 6.0}}}
      - {clipping: {init_args: {lower_bound: 16.0}}, optimizer: {init_args: {lr: 8.0}}}
      - {clipping: {init_args: {lower_bound: 32.0}}, optimizer: {init_args: {lr: 10.0}}}
select: [balanced_accuracy, worst_class_accuracy]
metrics: [balanced_accuracy, worst_class_accuracy, epsilon]
baseline: unbounded
seeds: 5
tuning_seeds: 2
output_dir: runs/privacy_fashion_mnist
