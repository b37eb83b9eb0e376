# Balanced Softmax: train on logits plus log class counts, predict from the logits.
model:
  class_path: ERM
  init_args:
    criterion: {class_path: BalancedSoftmaxLoss}
