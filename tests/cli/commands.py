import pytest
import torch

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="is about a machine with no GPU")


def assert_one_line(result, words):
    status, out, err = result
    errors = [line for line in err.splitlines() if line.startswith("error: ")]
    assert (status != 0, out, len(errors)) == (True, "", 1)
    assert words in errors[0]
