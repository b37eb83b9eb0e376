"""Configs under another locale, and one folder for several ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch import distributed

from lightning_robust._files import output_folder, write_text
from lightning_robust.cli._parser import Parser


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_config_keeps_its_letters_under_a_windows_locale(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr("locale.getpreferredencoding", lambda *_: "cp1252")
    monkeypatch.setattr("jsonargparse._paths.open", lambda path: open(path, encoding="cp1252"), raising=False)  # noqa: PTH123, SIM115
    (path := tmp_path / "config.yaml").write_text("column: âge\n", encoding=encoding)
    parser = Parser()
    parser.add_argument("--column", type=str)
    assert parser.parse_path(path).column == "âge"


def test_ranks_take_turns_in_one_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    arrived = threading.Event()

    def second_rank():
        arrived.set()
        with output_folder(tmp_path, {"audit.json": None}) as folder:
            return (folder / "audit.json").read_text()

    with ThreadPoolExecutor(1) as pool:
        with output_folder(tmp_path, {"audit.json": None}) as folder:
            second = pool.submit(second_rank)
            arrived.wait()
            with pytest.raises(TimeoutError):
                second.result(timeout=0.2)
            write_text(folder / "audit.json", "first")
        assert second.result() == "first"
