# For `lightning-robust controls`: Fashion-MNIST under lighting, with the covariance estimated and PMH's defaults.
model:
  class_path: PMH
  init_args:
    model: mlp
    learning_rate: 0.002
    scheduler: {class_path: CosineDecay}
    covariance:
      class_path: AugmentationEstimator
      init_args:
        max_samples: 4096
        transforms:
          - class_path: LightingShift
data:
  class_path: ShiftedDataModule
  init_args:
    source: {class_path: FashionMNIST, init_args: {root: data}}
    shift: {class_path: LightingShift}
    augmentation: false
    batch_size: 128
    eval_batch_size: 1000
trainer: {max_steps: 600, limit_val_batches: 0}
seeds: 3
output_dir: runs/shift_lighting
