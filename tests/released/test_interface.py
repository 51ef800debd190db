"""samples/interface.txt lists what releases have offered. Lines are added, and never removed."""

from tests.released.interface import SAMPLES, commands, json_keys, python_names

RELEASED = set((SAMPLES / "interface.txt").read_text().splitlines())
KEYS = {line for line in RELEASED if " --json ." in line}


def test_no_name_argument_command_or_flag_has_gone():
    assert RELEASED - KEYS - {*python_names(), *commands()} == set()


def test_no_json_key_has_gone(call_tenset, tmp_path):
    assert KEYS - set(json_keys(call_tenset, tmp_path)) == set()
