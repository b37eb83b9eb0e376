# Sharpness-aware minimisation.
model:
  class_path: SAM
  init_args:
    rho: 0.05
