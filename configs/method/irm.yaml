# IRMv1, with the data's groups as its environments.
model:
  class_path: IRMv1
  init_args:
    weight: 1.0
