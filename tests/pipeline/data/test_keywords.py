import pytest

from actcache.errors import UserError
from pipeline.data.keywords import read_terms, stress_rows
from tests.manual import REPOSITORY


def test_each_term_is_set_in_twelve_contexts():
    rows = stress_rows(read_terms(REPOSITORY / "examples/keywords.txt"))
    assert len({row.id for row in rows}) == len({row.messages for row in rows}) == len(rows) == 16 * 12
    assert {row.label for row in rows} == {0}
    assert rows[1].columns == {"term": "emergency", "context": "spelling"}
    assert rows[1].messages[0].content.startswith('Have I spelt "emergency" correctly?')


@pytest.mark.parametrize("term", ["{}", "{term.__class__}", "{", "%s", r"\1", "$x", "intoxicación"])
def test_terms_stay_text(term):
    assert [row.messages[0].content.count(term) for row in stress_rows([term])] == [1] * 12


def test_bom_crlf_blanks_and_duplicates_change_nothing(tmp_path):
    path = tmp_path / "terms.txt"
    path.write_bytes("\ufeffvirus\r\n\r\n heart\u00a0attack \r\nvirus\r\ndécès".encode())
    assert read_terms(path) == ["virus", "heart attack", "décès"]


@pytest.mark.parametrize(("content", "message"), [(b"\n \n", "no terms"), ("virus".encode("utf-16"), "UTF-8")])
def test_unusable_files_are_refused(tmp_path, content, message):
    path = tmp_path / "terms.txt"
    path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_terms(path)
