# Long-tailed self-distillation: a balanced teacher, then a student, in one fit.
model:
  class_path: SelfDistillation
  init_args:
    attack:
      class_path: PGD
      init_args:
        eps: 8/255
        steps: 10
    teacher_fraction: 0.3
    distillation_weight: 5.0
