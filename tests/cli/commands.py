from pathlib import Path

import pytest
import torch

BENCH_SAMPLE = Path(__file__).parents[1] / "bench" / "samples" / "bench-v1.json"
SAMPLES = Path(__file__).parents[1] / "profile" / "samples"
LADDER_SAMPLE = SAMPLES / "ladder-v1.json"
TINY = "--batch 1 --heads 2 --seq 32 --dim 16 --runs 1 --rest-ms 0"

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="is about a machine with no GPU")


def assert_one_line(result, words):
    status, out, err = result
    errors = [line for line in err.splitlines() if line.startswith("error: ")]
    assert (status != 0, out, len(errors)) == (True, "", 1)
    assert words in errors[0]
