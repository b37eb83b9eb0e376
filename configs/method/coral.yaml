# Deep CORAL: aligns feature covariances with an unlabelled second domain, or between groups.
model:
  class_path: CORAL
  init_args:
    weight: 1.0
