# The Free Spoken Digit Dataset, scored by speaker, on Whisper's encoder. Takes 0 to 4 are its test set.
# Needs the hf and audio extras.
model:
  class_path: ERM
  init_args:
    model: hf:openai/whisper-tiny
    pretrained: true
    adapter: {class_path: lightning_robust.models.LoRA, init_args: {rank: 8}}
    learning_rate: 0.002
data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: Table
      init_args:
        path: data/fsdd/recordings
        pattern: "{digit}_{speaker}_{take}.wav"
        audio: file
        duration: 1.0
        target: digit
        group: speaker
        test_where: take < 5
    batch_size: 32
trainer:
  max_epochs: 2
