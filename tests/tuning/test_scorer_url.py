from pathlib import Path

import pytest

from whynext import InputError
from whynext.tuning.scorer import validate_scorer_directory


@pytest.mark.parametrize("path", ["s3://bucket/scorer", Path("s3://bucket/scorer")])
def test_scorer_url_is_rejected_as_an_output_directory(path):
    with pytest.raises(InputError, match="URL"):
        validate_scorer_directory(path)
