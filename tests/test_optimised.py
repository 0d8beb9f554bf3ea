"""The other tests turn LLVM's optimisations off, for speed. Users do not, and those optimisations
fuse products into additions and vectorise reductions."""

import re

from tests.helpers import python


def test_sums_and_reads_with_every_optimisation_on():
    code = """
        import sys

        import pytest

        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
    """
    picked = "drift or rest or brackets or float16_product or (reads_keep and rows) or scatter"
    output = python(code, "tests/test_sums.py", "tests/test_bits.py", "-k", picked, XLA_FLAGS="")
    assert int(re.search(r"(\d+) passed", output)[1]) >= 40
