import time
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from support.conversation import Conversation, on_a100
from support.fake_github.server import serving
from tolbot.github.api import connection


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path) as fake:
        yield fake


@pytest.fixture
def bare(hub, tmp_path, pauses):
    """tolbot is not installed yet."""
    return Conversation(hub, tmp_path)


@pytest.fixture
def bot(bare):
    """One target, whose one test passes on main."""
    bare.install(on_a100())
    return bare


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that retries would have waited."""
    waited = []
    monkeypatch.setattr(connection, "time", SimpleNamespace(sleep=waited.append, time=time.time))
    return waited


@pytest.fixture
def with_app(bare):
    key = rsa.generate_private_key(65537, 2048)
    bare.hub.app_public_key = key.public_key()
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    bare.env |= {"TOLBOT_APP_ID": "12", "TOLBOT_APP_PRIVATE_KEY": pem.decode()}
