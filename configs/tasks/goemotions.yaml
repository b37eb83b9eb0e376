# 28 emotions of Reddit comments, several to a comment. A small network learns from MiniLM's frozen features, which
# the first run stores in data/cache. Needs the hf extra.
model:
  class_path: ERM
  init_args: {model: mlp, task: multilabel}
data:
  class_path: SourceDataModule
  init_args:
    source:
      class_path: FrozenFeatures
      init_args:
        model: hf:sentence-transformers/all-MiniLM-L6-v2
        cache_dir: data/cache
        source:
          class_path: Table
          init_args:
            path: data/goemotions/train.tsv
            val_path: data/goemotions/dev.tsv
            test_path: data/goemotions/test.tsv
            column_names: [text, emotions, id]
            text: text
            target: emotions
            label_separator: ","
            class_names: data/goemotions/labels.txt
    batch_size: 256
trainer:
  max_epochs: 15
