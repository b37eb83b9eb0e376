# Office-Caltech's ten objects on frozen ResNet-18 features, from Amazon's product shots to Caltech's photographs.
model:
  class_path: PMH
  init_args:
    model: mlp
    learning_rate: 0.002
    scheduler: {class_path: CosineDecay}
    covariance: {class_path: SubspaceEstimator, init_args: {align: samples, rank: 32}}
candidates:
  - {cap: 0.3}
  - {cap: null}
  - {cap: 0.3, covariance: &means {init_args: {align: class_means, rank: 9}}}
  - {cap: null, covariance: *means}
  - {cap: null, weight: 3.0, covariance: *means}
data:
  class_path: ShiftedDataModule
  init_args:
    source:
      class_path: FrozenFeatures
      init_args:
        source: {class_path: ImageFolder, init_args: {root: data/office_caltech10/amazon, size: 128}}
        <<: &encoder {model: resnet18, input_size: 128, preprocessing: resize, cache_dir: runs/features}
    shifted_source:
      class_path: FrozenFeatures
      init_args:
        source: {class_path: ImageFolder, init_args: {root: data/office_caltech10/caltech, size: 128}}
        <<: *encoder
    test_fraction: 0.4
    val_fraction: 0.3
    batch_size: 64
others:
  CORAL:
    class_path: CORAL
    candidates:
      - {weight: 3}
      - {weight: 300}
      - {weight: 10000}
      - {weight: 0.3, match_means: true}
      - {weight: 30, match_means: true}
  training on both domains: {class_path: ERM, data: {train_on_shifted: true}}
trainer: {max_steps: 200, limit_val_batches: 0}
seeds: 5
output_dir: runs/matching/office
