# The focal loss, which weighs down samples that are already easy.
model:
  class_path: ERM
  init_args:
    criterion:
      class_path: FocalLoss
      init_args: {focus: 2.0}
