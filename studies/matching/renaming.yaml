# The package of a standard-library function whose variables are renamed. Σ lies on the variables' names.
model:
  class_path: PMH
  init_args:
    model: mlp
    learning_rate: 0.002
    scheduler: {class_path: CosineDecay}
    covariance: {class_path: studies.matching.renaming.Tokens}
candidates: &strengths
  - {weight: 0.3}
  - {weight: 0.3, cap: 1.0}
  - {weight: 0.3, cap: null}
  - {weight: 3.0, cap: null}
  - {weight: 0.3, cap: null, layers: [head]}
data:
  class_path: studies.matching.domains.Domains
  init_args: {reader: studies.matching.renaming.read, root: .}
others:
  other tokens:
    class_path: PMH
    init_args:
      covariance: {class_path: studies.matching.renaming.Tokens, init_args: {variables: false}}
    candidates: *strengths
  training on shifted copies: {class_path: ERM, data: {train_on_shifted: true}}
trainer: {max_steps: 400, limit_val_batches: 0}
seeds: 5
output_dir: runs/matching/renaming
