"""uv.lock installs on any machine."""

import re
import tomllib
from pathlib import Path

LOCK_TEXT = (Path(__file__).resolve().parents[2] / "uv.lock").read_text(encoding="utf-8")


def test_lock_file_names_only_public_pypi():
    origins = set(re.findall(r'(?:url|registry) = "([a-z]+://[^/"]*|[^"]*)', LOCK_TEXT))
    assert origins == {"https://pypi.org", "https://files.pythonhosted.org"}


def test_lock_file_has_one_opencv_distribution():
    names = {package["name"] for package in tomllib.loads(LOCK_TEXT)["package"]}
    assert {name for name in names if name.startswith("opencv")} == {"opencv-python-headless"}
