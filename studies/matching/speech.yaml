# Spoken digits by new speakers. Σ is the residual about each digit's mean over the training speakers.
model:
  class_path: PMH
  init_args:
    model: mlp
    learning_rate: 0.002
    scheduler: {class_path: CosineDecay}
    covariance: {class_path: ContentResidualEstimator, init_args: {rank: 32}}
candidates: [{weight: 0.05}, {weight: 0.3, cap: 1.0}, {weight: 0.05, cap: null}, {weight: 0.5, cap: null}]
data:
  class_path: studies.matching.domains.Domains
  init_args: {reader: studies.matching.speech.read, root: data/fsdd/recordings}
trainer:
  max_steps: 300
  limit_val_batches: 0
  callbacks: [{class_path: DriftEvaluation}]
seeds: 5
output_dir: runs/matching/speech
