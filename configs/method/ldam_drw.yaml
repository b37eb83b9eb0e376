# LDAM-DRW: wider margins for rare classes, and class weights for the last fifth of training.
model:
  class_path: LDAM
  init_args:
    margin: 0.5
    reweight_after: 0.8
    # A cosine would leave the reweighted part almost no learning rate.
    scheduler:
      class_path: StepDecay
      init_args: {milestones: [0.8, 0.9]}
