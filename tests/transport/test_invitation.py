import pytest

from p2p.transport.invitation import Invitation, parse, read
from p2p.transport.options import LinkError

INVITATION = Invitation(bytes(range(32)), b"s" * 16, ("192.0.2.7:4000",), None, "off")
TEXT = INVITATION.text


@pytest.mark.parametrize(
    "typed",
    [f" {TEXT}\n", f"`{TEXT}`", TEXT.upper(), f"{TEXT[:70]}\r\n  {TEXT[70:]}", f"p2p join {TEXT}"],
)
def test_it_survives_being_pasted(typed):
    assert parse(typed) == INVITATION


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "file").write_text(f"{TEXT}\r\n", encoding)
    assert read(tmp_path / "file") == INVITATION


def test_every_cut_and_every_slip_is_named_and_none_is_quoted():
    head = TEXT.rindex("-") + 1
    for at in range(head, len(TEXT)):
        slip = TEXT[:at] + "ab"[TEXT[at] == "a"] + TEXT[at + 1 :]
        for typed, cause in ((TEXT[:at], "cut short"), (slip, "mistyped")):
            with pytest.raises(LinkError, match=cause) as error:
                parse(typed)
            assert TEXT[head : head + 8] not in str(error.value)
    for typed, cause in (
        ("hello", "not an invitation"),
        ("p2p2" + TEXT[4:], "newer"),
        (TEXT + "é", "mistyped"),
    ):
        with pytest.raises(LinkError, match=cause):
            parse(typed)
    assert "sss" not in repr(INVITATION)
