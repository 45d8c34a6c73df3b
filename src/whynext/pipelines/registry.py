"""Selects the refitter of a model's job."""

from whynext.inference.engine import Engine
from whynext.inference.kg_engine import KgEngine
from whynext.inference.session_engine import SessionEngine
from whynext.pipelines.kg.ablations import KgRefitter
from whynext.pipelines.refit import Refitter
from whynext.pipelines.sessions.ablations import SessionRefitter


def create_refitter(engine: Engine) -> Refitter:
    if isinstance(engine, SessionEngine):
        return SessionRefitter(engine)
    assert isinstance(engine, KgEngine)
    return KgRefitter(engine)
