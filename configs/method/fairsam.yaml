# FairSAM. Needs data with groups.
model:
  class_path: FairSAM
  init_args:
    rho: 0.05
