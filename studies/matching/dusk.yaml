# CamVid from day to dusk. Two layers each have a covariance of their channels, from darkened training frames.
model:
  class_path: PMH
  init_args:
    model: {class_path: studies.matching.dusk.Decoder}
    task: {class_path: studies.matching.dusk.RareClasses}
    learning_rate: 0.005
    scheduler: {class_path: CosineDecay}
    covariance: {class_path: PairEstimator, init_args: {rank: 32, max_samples: 48}}
    inject_at: [features, narrow]
    layers: [context]
    dense: channels_first
    refresh_every: 3
candidates:
  - {weight: 0.3}
  - {weight: 1.0, cap: null, normalize: true}
  - {weight: 20.0, cap: null, normalize: true}
  - {weight: 1.0, cap: null, layers: [head]}
data:
  class_path: studies.matching.domains.Domains
  init_args: {reader: studies.matching.dusk.read, root: data/camvid, batch_size: 4}
others:
  training on shifted copies: {class_path: ERM, data: {train_on_shifted: true}}
trainer: {max_steps: 600, limit_val_batches: 0}
seeds: 3
output_dir: runs/matching/dusk
