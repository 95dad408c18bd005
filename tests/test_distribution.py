"""The non-code files of the installed distribution."""

from importlib.metadata import files

import pytest


@pytest.mark.parametrize(
    "copyright_holder",
    ["QuantStack", "NumScale", "Wenzel Jakob", "Free Software Foundation", "Princeton", "Alpaydin"],
)
def test_licence_notices_name_each_bundled_work(copyright_holder):
    assert any(
        copyright_holder in path.read_text("utf-8") for path in files("fastnn") if "licenses" in path.parts
    )
