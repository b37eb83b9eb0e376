# CAR with its paper's settings.
model:
  class_path: CAR
  init_args:
    weight: 0.5
    ema_decay: 0.5
    frequency_offset: 0.2
