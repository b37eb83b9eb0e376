# Balanced Softmax with a stronger prior: the winner of configs/studies/long_tail_cifar100.yaml.
model:
  class_path: ERM
  init_args:
    criterion: {class_path: BalancedSoftmaxLoss, init_args: {prior_scale: 1.25}}
