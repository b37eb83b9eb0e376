# Cross-entropy weighted by the inverse effective number of samples of each class.
model:
  class_path: ERM
  init_args:
    criterion:
      class_path: ClassBalancedLoss
      init_args: {overlap: 0.9999}
