# Sample weights that make group and label independent.
model:
  class_path: Reweighing
