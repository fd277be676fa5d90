"""The page on served traffic."""

import gzip

import numpy as np
import pytest
from click.testing import CliRunner

import probes
from actcache import UserError
from probes.cli import main
from probes.serving.request_log import LoggedVerdict
from tests.manual import REPOSITORY
from tests.pages import HOSTILE, Page
from tests.probes.serving.logs import request, write


def chats(flags, start=0, threshold=1.0, draw="conversation"):
    """Two turns each. A flagged chat is flagged at both."""
    requests = []
    for chat, is_flagged in enumerate(flags, start):
        for turn in (1, 2):
            score = threshold + (1 if is_flagged else -1 - chat % 7 / 7)
            scored = {"threshold": threshold, "p_value": 0.01 if is_flagged else 0.5, "flagged": is_flagged}
            fields = {"conversation": str(chat), "turn": turn, "prompt_tokens": 100 * turn, "flagged": is_flagged}
            requests.append(request(2 * chat + turn, score, scored=scored, bound=0.05, draw=draw, **fields))
    return requests


@pytest.fixture
def page_of(tmp_path):
    def page(requests):
        return Page(probes.report_traffic(write(tmp_path / "log.jsonl", requests), tmp_path / "page.html").read_bytes())

    return page


def every(step, count):
    return (np.arange(count) % step == 0).tolist()


@pytest.mark.parametrize(
    ("requests", "headline", "sentence"),
    [
        (chats(every(50, 200)), "within the bound", "flagged 4 of 200 conversations (2.0%"),
        (chats(every(50, 200), draw="turn"), "within the bound", "flagged 4 of 396 turns"),
        (chats(every(15, 60)), "may be chance", "Its bound is 5.0%"),
        (chats([False] * 600 + [True] * 20), "clearly above", "and is still raised"),
        (chats([True] * 50) + chats([False] * 40, 50, threshold=3.0), "within the bound", "flagged 0 of 40"),
        ([request(number, 0.5) for number in range(3)], "No threshold yet", "hold 3 conversations"),
    ],
)
def test_the_headline_sets_the_latest_guards_rate_against_its_bound(page_of, requests, headline, sentence):
    page = page_of(requests)
    assert headline in next(each["text"] for each in page.find("p", "class") if each["class"] == "headline")
    assert sentence in page.text


def test_the_page_has_each_view_and_holds_a_clients_id_as_text_and_no_prompt(page_of):
    verdicts = [LoggedVerdict(outcome="cleared", seconds=0.25)]
    fields = {"id": HOSTILE, "prompt": "a secret", "verdicts": verdicts, "bound": 0.05, "draw": "conversation"}
    page = page_of([*chats(every(10, 40)), request(99, 9.0, scored={"threshold": 1.0}, **fields)])
    page.assert_inert()
    titles = ["Flagged share over time", "Scores against the calibration's", "By length", "By turn"]
    assert [each["alt"] for each in page.find("img")] == titles
    cells = "|".join(each["text"] for each in page.find("td"))
    assert "129–512|40|" in cells and "|2|40|" in cells and "cleared|1|0.25" in cells
    assert HOSTILE in cells and "a secret" not in page.text


def test_the_command_reads_rotated_logs_and_those_of_the_last_release(tmp_path):
    old = tmp_path / "requests.jsonl.1.gz"
    old.write_bytes(gzip.compress((REPOSITORY / "tests/fixtures/format-2/requests.jsonl").read_bytes()))
    words = ["report", str(old), str(write(tmp_path / "requests.jsonl", [])), "--out", str(tmp_path / "page.html")]
    assert CliRunner().invoke(main, words).exit_code == 0
    assert "do not name their conversation" in (tmp_path / "page.html").read_text()
    assert "--overwrite" in CliRunner().invoke(main, words).output


def test_a_log_is_never_replaced_and_an_empty_one_is_refused(tmp_path):
    log = write(tmp_path / "log.jsonl", [])
    with pytest.raises(UserError, match="one of the logs"):
        probes.report_traffic(log, log, overwrite=True)
    with pytest.raises(UserError, match="no request"):
        probes.report_traffic(log, tmp_path / "page.html")
