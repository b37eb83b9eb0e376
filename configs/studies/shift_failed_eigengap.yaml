# For `lightning-robust controls`: lighting of 64 equal components, cut at rank 8, where the eigengap fails.
model:
  class_path: PMH
  init_args:
    model: mlp
    learning_rate: 0.002
    scheduler: {class_path: CosineDecay}
    covariance:
      class_path: AugmentationEstimator
      init_args:
        rank: 8
        max_samples: 4096
        transforms:
          - &lighting {class_path: LightingShift, init_args: {strength: 0.8, components: 64}}
data:
  class_path: ShiftedDataModule
  init_args:
    source: {class_path: FashionMNIST, init_args: {root: data}}
    shift: *lighting
    augmentation: false
    batch_size: 128
    eval_batch_size: 1000
others:
  suggested rank:
    class_path: PMH
    init_args:
      covariance:
        class_path: AugmentationEstimator
        init_args: {max_samples: 4096, transforms: [*lighting]}
trainer: {max_steps: 600, limit_val_batches: 0}
seeds: 3
output_dir: runs/shift_failed_eigengap
