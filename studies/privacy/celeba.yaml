# Clipping rules for a head on frozen ResNet-18 features, for blond hair in CelebA. ε is per image, not per person.
data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: FrozenFeatures
      init_args:
        source: {class_path: CelebA, init_args: {root: data/celeba, target: Blond_Hair, group: Male, size: 112}}
        model: resnet18
        input_size: 112
        preprocessing: resize
        cache_dir: runs/features
    batch_size: 1000
trainer: {max_epochs: 10, limit_val_batches: 0}
shared:
  model: linear
  target_epsilon: 1.0
  optimizer: {class_path: torch.optim.SGD, init_args: {momentum: 0.9}}
  scheduler: {class_path: CosineDecay}
methods:
  unbounded:
    class_path: DPSGD
    init_args:
      clipping: {class_path: BoundedAdaptiveClipping, init_args: {lower_bound: 0.0}}
    candidates: &rates [{learning_rate: 1.0}, {learning_rate: 3.0}, {learning_rate: 10.0}, {learning_rate: 30.0}]
  floor 0.1:
    class_path: DPSGD
    candidates: *rates
  tuned floor:
    class_path: DPSGD
    init_args:
      clipping: {class_path: BoundedAdaptiveClipping}
    candidates: &floors
      - {clipping.lower_bound: 3.0, learning_rate: 5.0}
      - {clipping.lower_bound: 10.0, learning_rate: 5.0}
      - {clipping.lower_bound: 20.0, learning_rate: 3.0}
      - {clipping.lower_bound: 10.0, learning_rate: 1.5}
  constant:
    class_path: DPSGD
    init_args:
      clipping: {class_path: ConstantClipping}
    candidates:
      - {clipping.bound: 3.0, learning_rate: 5.0}
      - {clipping.bound: 10.0, learning_rate: 5.0}
      - {clipping.bound: 20.0, learning_rate: 3.0}
      - {clipping.bound: 10.0, learning_rate: 1.5}
  tuned floor + Balanced Softmax:
    class_path: DPSGD
    init_args:
      clipping: {class_path: BoundedAdaptiveClipping}
      criterion: {class_path: BalancedSoftmaxLoss, init_args: {class_counts: [85, 15]}}
    candidates: *floors
select: [balanced_accuracy, worst_class_accuracy]
metrics: [balanced_accuracy, worst_class_accuracy, worst_group_class_accuracy, epsilon]
seeds: 5
output_dir: runs/privacy/celeba
