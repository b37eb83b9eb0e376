# Cross-entropy plus the gap between groups in the probability of the true label.
model:
  class_path: FairReg
  init_args:
    weight: 1.0
    gap: probability_per_label
