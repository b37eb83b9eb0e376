# CAR on top of Balanced Softmax.
model:
  class_path: CAR
  init_args:
    criterion: {class_path: BalancedSoftmaxLoss}
