"""The one evaluation engine. It knows no Trainer."""
