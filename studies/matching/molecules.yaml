# QM9's HOMO-LUMO gap, with noise of 0.1 Å on the atoms' positions.
model:
  class_path: PMH
  init_args:
    model: {class_path: studies.matching.molecules.Network}
    task: regression
    learning_rate: 0.01
    scheduler: {class_path: CosineDecay}
    covariance: {class_path: studies.matching.molecules.PositionNoise}
candidates:
  - {weight: 0.03}
  - {weight: 0.3}
  - {weight: 0.3, cap: 1.0}
  - {weight: 1.0, cap: null, layers: [head]}
  - {weight: 3.0, cap: null, layers: [head]}
data:
  class_path: studies.matching.domains.Domains
  init_args: {reader: studies.matching.molecules.read, root: data/qm9}
trainer: {max_steps: 1000, limit_val_batches: 0}
seeds: 3
output_dir: runs/matching/molecules
