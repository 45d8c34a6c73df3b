"""The precedence, validation and serialization of settings."""

import pytest

from whynext import InputError
from whynext.settings import KgSettings, SessionSettings


def test_options_override_config_file_and_config_file_overrides_defaults(tmp_path):
    path = tmp_path / "settings.toml"
    path.write_text('\ufeffseed = 1\nmodel = "gru"\n[training]\nwidth = 8\n[columns]\nitem = "SKU"', encoding="utf-8")
    settings = SessionSettings.resolve(path, {"seed": 2, "model": None, "columns": {"session": "Visit"}})
    assert (settings.seed, settings.model, settings.training.width, settings.training.blocks) == (2, "gru", 8, 1)
    assert settings.columns == {"item": "SKU", "session": "Visit"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"colour": 1}, "no setting 'colour'. Choose from: .*columns"),
        ({"training": {"depth": 1}}, "no setting 'depth'. Choose from: width"),
        ({"model": "kgat"}, "model cannot be 'kgat'.*'rigrec'"),
        ({"item_graph": "titles,brands"}, "item_graph cannot be 'brands'.*'concepts'"),
        ({"llm_sessions": "some"}, "llm_sessions cannot be 'some'"),
        ({"training": {"dropout": 2}}, "training.dropout cannot be 2"),
    ],
)
def test_validation_error_names_the_invalid_setting(options, message):
    with pytest.raises(InputError, match=message):
        SessionSettings.resolve(None, options)


def test_error_names_the_unreadable_config_file(tmp_path):
    (tmp_path / "bad.toml").write_text("seed = ")
    for name in ("bad.toml", "missing.toml"):
        with pytest.raises(InputError, match=name):
            KgSettings.resolve(tmp_path / name, {})


def test_llm_url_is_excluded_from_serialization():
    assert "secret" not in SessionSettings(llm_url="http://me:secret@127.0.0.1/v1").model_dump_json()
