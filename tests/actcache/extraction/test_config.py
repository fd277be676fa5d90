from typing import get_type_hints

from actcache.extraction import ExtractOptions, ExtractSettings


def test_editors_see_every_setting_with_its_type():
    assert get_type_hints(ExtractOptions) == get_type_hints(ExtractSettings)
