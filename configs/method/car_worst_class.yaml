# Balanced Softmax plus the worst class's whole soft error: this library's variant of CAR.
model:
  class_path: CAR
  init_args:
    criterion: {class_path: BalancedSoftmaxLoss}
    norm: worst_class
    weight: 0.25
    frequency_offset: 1.0
