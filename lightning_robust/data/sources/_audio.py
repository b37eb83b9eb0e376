"""Audio files, decoded when a batch needs them."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_robust._files import valid_text
from lightning_robust._splits import Fingerprints, file_fingerprints
from lightning_robust.data._local_files import describe_bad_download, local_path
from lightning_robust.data.sources._images import DamagedFileError, _shown, find_files, warn_of_skipped
from lightning_robust.data.sources._split import Split

AUDIO_SUFFIXES = (".aif", ".aiff", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".wav")


class AudioFiles:
    """Audio files that index like a float tensor ``(N, samples)``: mono, resampled, and cut or padded at the end."""

    def __init__(self, paths: Sequence[str], *, sample_rate: int, duration: float) -> None:
        self.paths, self.sample_rate, self.duration = paths, sample_rate, duration
        self._has_warned = False

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Any, /) -> Tensor:
        clips = np.zeros((len(rows), round(self.duration * self.sample_rate)), np.float32)
        for clip, row in zip(clips, rows.tolist(), strict=True):
            wave = self._read(self.paths[row])[: len(clip)]
            clip[: len(wave)] = wave
        return torch.from_numpy(clips)

    def fingerprints(self, rows: Tensor) -> Fingerprints:
        return file_fingerprints([self.paths[row] for row in rows.tolist()])

    def _read(self, path: str) -> np.ndarray:
        from scipy.signal import resample_poly  # Slow to import.

        try:
            import soundfile
        except ImportError:
            raise ImportError("Reading audio needs soundfile: pip install 'lightning-robust[audio]'.") from None
        try:
            with Path(path).open("rb") as raw, soundfile.SoundFile(raw) as file:
                rate, seconds = file.samplerate, file.frames / file.samplerate
                # The resampling filter looks a little past the end.
                wave = file.read(math.ceil((self.duration + 0.1) * rate), "float32", always_2d=True).mean(1)
        except FileNotFoundError:
            raise FileNotFoundError(f"The audio file {_shown(path)} is missing. Correct the path.") from None
        except soundfile.SoundFileError:
            cause = describe_bad_download(path) or f"is damaged, or none of {', '.join(AUDIO_SUFFIXES)}"
            raise DamagedFileError(f"The audio file {_shown(path)} {cause}. Replace or remove it.") from None
        if not len(wave) or not np.isfinite(wave).all():
            raise DamagedFileError(f"The audio file {_shown(path)} holds no valid samples. Replace or remove it.")
        if seconds > self.duration and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The audio file {_shown(path)} lasts {seconds:.3g} s, of which the first {self.duration:g} s are "
                "read. Other files may be like it. Raise `duration` to keep more.",
                stacklevel=2,
            )
        return wave if rate == self.sample_rate else resample_poly(wave, self.sample_rate, rate)


def unlabelled_audio(path: str | Path, *, sample_rate: int, duration: float) -> Split:
    """One audio file, or all under a folder, as samples to predict."""
    path = local_path(path)
    folder, found = (path, find_files(path)) if path.is_dir() else (path.parent, [path.name])
    names = [name for name in found if name.lower().endswith(AUDIO_SUFFIXES)]
    if not names:
        raise ValueError(f"Found no audio files under {path}. They end in {', '.join(AUDIO_SUFFIXES)}.")
    warn_of_skipped(folder, sorted(set(found) - set(names)), "not a supported audio file")
    files = AudioFiles([f"{folder}/{name}" for name in names], sample_rate=sample_rate, duration=duration)
    return Split(files, torch.full((len(names),), -1), names=list(map(valid_text, names)))
