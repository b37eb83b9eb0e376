# Training in which half of the samples are corrupted. Name the corruptions that you expect.
model:
  class_path: AugmentedTraining
  init_args:
    transform:
      class_path: lightning_robust.corruptions.RandomCorruption
      init_args: {corruptions: common}
