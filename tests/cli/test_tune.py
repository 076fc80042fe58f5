"""`tilewise tune`, with invented times, and the file of tiles that it leaves."""

import json
from pathlib import Path

import pytest
import torch

import tilewise as library
from tests.cli.commands import SAMPLES, assert_one_line, without_gpu
from tilewise._kernels.portable import tiles, tuning
from tilewise._tools.bench import results
from tilewise._tools.cli import tune
from tilewise._tools.profile import tile_search
from tilewise._tools.profile.workload import DenseWorkload

TUNE = "tune --shape 1,1,200,64"
WANTED = (64, 128, 4, 2)
ENTRY = {"gpu": "another", "kernel": "forward", "precision": "16-bit", "width": 64}
ENTRY |= dict(zip(tuning.CHOICES, WANTED, strict=True))


@pytest.fixture
def invented_times(monkeypatch, device):
    """The further a tile lies from WANTED, the slower it is."""

    def milliseconds(trial):
        if trial.sizes[3] == 4:
            raise RuntimeError("too large")
        return 1 + sum(abs(size - wanted) / wanted for size, wanted in zip(trial.sizes, WANTED, strict=True))

    monkeypatch.setattr(tile_search.Trial, "milliseconds", milliseconds)
    monkeypatch.setattr(tile_search, "_CHECKED_LENGTH", 140)
    monkeypatch.setattr(tune, "_MOST_TRIALS_AT_ONCE", 1)
    monkeypatch.setattr(tune, "_device", lambda: torch.empty(0, device=device).device)


def tile_in_use(device):
    return library.explain(*DenseWorkload(1, 1, 200, 200, 48).inputs(device), backend="triton").kernel


def write_tiles(entry=ENTRY, version=1):
    Path("tiles.json").write_text(json.dumps({"kind": "tiles", "version": version, "tiles": [entry]}))


def test_the_fastest_tile_is_saved_beside_other_gpus_and_then_used(tilewise, invented_times, device):
    write_tiles()
    assert "64 queries by 128 keys" not in tile_in_use(device)
    status, out, _ = tilewise(f"{TUNE} --rounds 5 --json")
    (row,) = json.loads(out)["rows"]
    assert (status, tuple(row["after"])) == (0, WANTED)
    assert any(trial["rejected"] == "RuntimeError: too large" for trial in row["tried"])
    assert {slot.gpu for slot in tuning.read(Path("tiles.json"))} == {"another", row["gpu"]}
    assert "64 queries by 128 keys" in tile_in_use(device)


@pytest.mark.gpu
def test_a_real_search_times_its_tiles_and_leaves_the_best_in_use(tilewise, device):
    status, out, _ = tilewise(f"{TUNE} --rounds 1 --json")
    (row,) = json.loads(out)["rows"]
    assert status == 0
    assert sum(trial["ms"] is not None for trial in row["tried"]) > 3
    assert "{} queries by {} keys".format(*row["after"]) in tile_in_use(device)


def test_a_fast_tile_that_is_wrong_is_not_saved(tilewise, invented_times, monkeypatch):
    monkeypatch.setattr(library, "attention", lambda q, k, v, **options: torch.zeros_like(q))
    status, out, err = tilewise(TUNE)
    assert status == 0
    assert "is passed over: WrongResultError" in err
    assert "No tile is clearly faster" in out
    assert not Path("tiles.json").exists()


def test_a_dry_run_saves_nothing(tilewise, invented_times, monkeypatch):
    monkeypatch.setattr(tile_search.Trial, "check", lambda trial, with_mask_and_bias: None)
    status, out, _ = tilewise(f"{TUNE} --backward --dry-run")
    assert status == 0
    assert all(words in out for words in ("key_sweep", "query_sweep", "Nothing is saved"))
    assert not Path("tiles.json").exists()


def test_a_trial_runs_its_own_tile_and_leaves_no_trace(tilewise, invented_times, monkeypatch):
    (trial,) = tune._first_trials([DenseWorkload(1, 1, 130, 130, 64)], ("key_sweep",), tune._device()).values()
    seen, tile_for = [], tiles.tile_for
    monkeypatch.setattr(tiles, "tile_for", lambda *key: seen.append((key[0], tile_for(*key))) or seen[-1][1])
    trial._replace(sizes=WANTED).run_once()
    assert ("key_sweep", tiles.TileSizes(*WANTED)) in seen
    assert tuning.tuned_tile(trial.slot.gpu, "key_sweep", torch.float16, 64) is None


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda: Path("tiles.json").write_text('{"kind": "til'), "not JSON"),
        (lambda: Path("tiles.json").write_text("[]"), "not a list of tiles"),
        (lambda: Path("tiles.json").mkdir(), "cannot be read"),
        (lambda: write_tiles(version=2), "format 2"),
        (lambda: write_tiles(ENTRY | {"rows": 100}), "rows = 100"),
        (lambda: write_tiles(ENTRY | {"keys": 64.0}), "keys = 64.0"),
        (lambda: Path("tiles.json").write_text(" " * (1 << 20) + "{}"), "limit of 1 MiB"),
        (lambda: Path("tiles.json").write_text("[" * 100_000), "not JSON"),
        (lambda: write_tiles(ENTRY | {"gpu": ""}), "names no GPU"),
        (lambda: write_tiles(ENTRY | {"gpu": "L4\0"}), "names no GPU"),
        (lambda: Path("tiles.json").write_text('{"kind": "Tiles", "tiles": []}'), "kind is 'Tiles'"),
        (lambda: write_tiles(None), "names no GPU"),
    ],
)
def test_a_damaged_file_gives_a_warning_and_the_defaults(tilewise, invented_times, device, damage, words):
    default = tile_in_use(device)
    damage()
    tuning.forget_file()
    with pytest.warns(RuntimeWarning, match=words):
        assert tile_in_use(device) == default
    assert_one_line(tilewise(TUNE), words)


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--shape 1,1,200,32", "two shapes share"), ("--shape 1,1,200,600", "up to 512"), ("--dtype fp8", "--dtype")],
)
def test_a_bad_line(tilewise, invented_times, flags, words):
    assert_one_line(tilewise(f"{TUNE} {flags}"), words)


def test_version_1_opens_whole():
    found = tuning.read(SAMPLES / "tiles-v1.json")
    assert found["NVIDIA L4", "key_sweep", "32-bit", 128] == (32, 64, 8, 1)
    assert results.dumps(tuning.to_document(found)) == (SAMPLES / "tiles-v1.json").read_text()


def test_a_pasted_name_still_finds_its_gpu(tilewise):
    write_tiles(ENTRY | {"gpu": "NVIDIA\N{NO-BREAK SPACE}L4 "})
    assert tuning.tuned_tile("NVIDIA L4", "forward", torch.float16, 64) == WANTED


def test_a_file_that_cannot_be_written_costs_no_search(tilewise, invented_times, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("TILEWISE_TILES", "file/tiles.json")
    monkeypatch.delattr(tile_search, "search")
    assert_one_line(tilewise(f"{TUNE} --dtype ' BF16'"), "cannot write file/tiles.json")


@without_gpu
def test_it_needs_a_gpu(tilewise):
    assert_one_line(tilewise("tune"), "needs a CUDA GPU")
