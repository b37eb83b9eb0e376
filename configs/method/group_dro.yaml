# GroupDRO over every pair of group and label.
model:
  class_path: GroupDRO
  init_args:
    step_size: 0.01
    by: group_and_label
